"""The definition of ChannelArithmetic, in NumPy."""

import numpy as np

from trtconv.operators.arithmetic import NO_SOURCE, Operation

FUNCTIONS = {
    Operation.KEEP: lambda x, y: x,
    Operation.LOAD: lambda x, y: y,
    Operation.ADD: np.add,
    Operation.SUB: np.subtract,
    Operation.SUB_FROM: lambda x, y: y - x,
    Operation.MUL: np.multiply,
    Operation.DIV: np.divide,
    Operation.DIV_INTO: lambda x, y: y / x,
    Operation.MAX: np.maximum,
    Operation.MIN: np.minimum,
    Operation.TANH: lambda x, y: np.tanh(x),
    Operation.SIGMOID: lambda x, y: 1 / (1 + np.exp(-x)),
    Operation.EXP: lambda x, y: np.exp(x),
    Operation.ABS: lambda x, y: np.abs(x),
}


@np.errstate(all="ignore")
def channel_arithmetic(steps, constants, *sources):
    axis = 2 if sources[0].ndim == 3 else 1
    planes = [np.moveaxis(source.astype(np.float32), axis, 0) for source in sources]
    result = np.zeros((steps.shape[1], *planes[0].shape[1:]), np.float32)
    for step, channel in np.ndindex(constants.shape):
        operation, source, picked = steps[step, channel]
        operand = constants[step, channel] if source == NO_SOURCE else planes[source][picked]
        result[channel] = FUNCTIONS[operation](result[channel], operand)
    return np.moveaxis(result, 0, axis)
