"""The CPU runner loads what ONNX Runtime loads, also with one of our nodes in the middle."""

import numpy as np
import onnx
import pytest

from tests.support import graphs

DEFORM = "DeformConv<pads=[1,1,1,1]>({}, w, offset)"
SCAN = f"""stack = Unsqueeze(x, first) pair = Concat<axis=0>(stack, stack) last, y = Scan<num_scan_inputs=1,
    scan_input_directions=[1], scan_output_axes=[1],
    body = turn (float[] sum, float[] item) => (float[] more, float[] seen)
    {{ d = {DEFORM.format("item")} more = Add(sum, d) seen = Neg(more) }}>(x, pair)"""


@pytest.mark.parametrize(
    "body",
    [
        f"""d = {DEFORM.format("x")} p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d) s = Shape(p)
            t = Shape<start=2>(d) lead = Slice(s, first, two) sizes = Concat<axis=0>(lead, t)
            y = Resize(p, , , sizes)""",
        f"q = com.microsoft.QuickGelu(x) d = {DEFORM.format('x')} y = Mul(q, d)",
        f"q = com.microsoft.QuickGelu(x) d = {DEFORM.format('q')} y = Mul(q, d)",
        f"d = {DEFORM.format('x')} y = ai.onnx.ml.Scaler<scale=[2.0], offset=[1.0]>(d)",
        f"""items = SplitToSequence(x) d = {DEFORM.format("x")} more = SequenceInsert(items, d)
            y = ConcatFromSequence<axis=0>(more)""",
        SCAN,
    ],
    ids=["pyramid", "contrib", "untyped", "ml", "sequence", "scan"],
)
def test_what_onnx_runtime_runs(body, tmp_path):
    text = f"g (float[n,4,h,w] x, float[n,18,h,w] offset) => (float[] y) {{ {body} }}"
    path = graphs.write(tmp_path / "m.onnx", text, w=(4, 4, 3, 3), first=np.array([0]), two=np.array([2]))
    model = onnx.load(path)
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("com.microsoft", "ai.onnx.ml"))
    onnx.save(model, path)
    inputs = graphs.random_arrays(x=(2, 4, 6, 5), offset=(2, 18, 6, 5))
    graphs.assert_same(graphs.ours(path, inputs), graphs.onnx_runtime(path, inputs))
