from samples.centerpoint.detector import sample
from samples.demo import show

show(sample())
