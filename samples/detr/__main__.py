from samples.demo import show
from samples.detr.model import sample

show(sample())
