from samples.ceasc.model import dense_twin, sample
from samples.demo import show

show(sample(), dense_twin())
