from samples.centerpoint.model import sample
from samples.demo import show

show(sample())
