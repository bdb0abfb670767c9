from samples.centernet.model import sample
from samples.demo import show

show(sample())
