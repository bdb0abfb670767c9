from samples.demo import show
from samples.flexconv.model import sample

made = sample()
assert made.accuracy
print(f"Trained. PyTorch's accuracy is {made.accuracy({'output': made.model(**made.inputs)}):.1%}.")
show(made)
