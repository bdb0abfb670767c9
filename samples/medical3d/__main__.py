from samples.demo import show
from samples.medical3d.model import mednext, on_tensorrt_alone

sample = mednext()
show(sample, on_tensorrt_alone(sample))
