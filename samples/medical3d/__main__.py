from samples.demo import show
from samples.medical3d.model import mednext

show(mednext())
