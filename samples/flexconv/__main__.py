from samples import engines
from samples.demo import show
from samples.flexconv.model import accuracy, sample

made, labels = sample()
print(f"Trained. PyTorch's accuracy is {accuracy(made.model(**made.inputs), labels):.1%}.")
for engine in show(made):
    print(f"{engine}: accuracy {accuracy(engines.run(engine, made.inputs)['output'], labels):.1%}")
