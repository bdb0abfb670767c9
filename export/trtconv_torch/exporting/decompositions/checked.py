"""The operators whose translations by PyTorch are held against PyTorch itself, and the refusal of all others."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trtconv.errors import Error
from trtconv_torch.internals.decomposing import is_operator

# tests/export/test_operator_samples.py runs these, after our decompositions have taken what they get wrong.
_ATEN = """
    _conj _fft_c2c _fft_c2r _fft_r2c _linalg_det _local_scalar_dense _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_no_training _prelu_kernel _softmax _to_copy _unique _unique2 _unsafe_view
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa abs acos acosh add addbmm addcdiv addcmul addmm addmv alias amax amin
    arange argmax argmin as_strided asin asinh atan atanh avg_pool1d avg_pool2d avg_pool3d baddbmm bilinear bincount
    bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil celu clamp clamp_max clamp_min clone col2im complex
    constant_pad_nd conv1d conv2d conv3d convolution copy cos cosh cumsum deg2rad detach div dot dropout einsum elu
    embedding embedding_renorm empty empty_like empty_strided eq erf erfc exp exp2 expand expm1
    fake_quantize_per_channel_affine fake_quantize_per_tensor_affine fill flip floor floor_divide fmod frac full
    full_like gather ge gelu glu grid_sampler group_norm gru gt hardsigmoid hardswish hardtanh histc im2col index
    index_put index_select instance_norm isclose isfinite isinf isnan isneginf isposinf layer_norm le leaky_relu lerp
    lift_fresh_copy linalg_cross linalg_det linalg_vector_norm linear linspace log log10 log1p log2 log_softmax logdet
    logical_and logical_not logical_or logical_xor logsumexp lstm lt masked_fill masked_scatter matmul max max_pool1d
    max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices maximum mean min
    minimum mish mm mul mv native_dropout native_group_norm native_layer_norm ne neg new_empty
    new_empty_strided new_full new_ones new_zeros nonzero ones ones_like pad permute
    pixel_shuffle pixel_unshuffle polar pow prelu prod rad2deg rand rand_like randn randn_like
    reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d roll round rsqrt scalar_tensor scaled_dot_product_attention
    scatter scatter_add scatter_reduce select select_scatter selu sigmoid sign silu sin sinh slice slice_scatter softmax
    softplus sort split split_with_sizes sqrt squeeze stack stft sub sum sym_size sym_storage_offset t tan tanh tile
    topk transpose tril triu trunc type_as unbind unfold unique_consecutive unique_dim unsqueeze upsample_bicubic2d
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d view
    view_as_complex view_as_real view_copy where zeros zeros_like
"""
_PRIMS = """
    abs acos acosh add asin asinh atan atanh broadcast_in_dim ceil convert_element_type cos cosh device_put div eq erf
    exp floor ge gt le log lt mul ne neg pow reshape round sin sinh sqrt squeeze sub sum tan tanh transpose where
"""
CHECKED = {"aten": frozenset(_ATEN.split()), "prims": frozenset(_PRIMS.split())}
# They are left out of the file.
_ASSERTIONS = ("_assert_", "sym_constrain_range")


def name_of(operator: Any) -> str:
    return str(operator.overloadpacket.__name__)


def is_checked(operator: Any) -> bool:
    """The operators of other libraries bring their own translations."""
    return operator.namespace not in CHECKED or name_of(operator) in CHECKED[operator.namespace]


class _Vetting(fx.Interpreter):
    """An interpreter, since a failure in one is traced back to the line of its node."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> None:
        if is_operator(target) and not is_checked(target) and not name_of(target).startswith(_ASSERTIONS):
            raise Error(f"{target.overloadpacket} has no translation that is known to be right.")

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> None:
        pass


def refuse_unchecked(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _Vetting(module).run(enable_io_processing=False)
