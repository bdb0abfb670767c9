"""PyTorch's own operator samples as trials, with edge values and with other sizes to feed."""

import functools
import itertools
import math
import random
import re
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from tests.export.judging import Trial, accepted, quietly


def named(text):
    return re.compile("|".join(text.split())).fullmatch


# Training, sparse layouts, decompositions of matrices, special functions, and what has no defined result.
_OUT_OF_SCOPE = named(r"""
    _.*[^_] torch\..* jiterator.* sparse\..* to_sparse masked\..* signal\..* .*_backward.* .*_loss .*cross_entropy.*
    .*kl_div
    linalg\.(?!cross|det|diagonal|vecdot|norm|matrix_norm|vector_norm|multi_dot|matrix_power|inv$|solve$|svd$|eigh$).*
    special\.(?!ndtr$|entr|xlog1py|erfcx).* .*gamma.* i0 cholesky.* lu.* geqrf ormqr .*svd.*rank pca_lowrank svd
    pinverse triangular_solve matrix_exp cauchy exponential geometric log_normal normal uniform rand.* multinomial
    bernoulli .*dropout.* .*rrelu .*fractional.* .*empty.* resize_.* hash_tensor histogram.* nextafter frexp cdouble
    cfloat chalf bfloat16 item equal allclose broadcast_shapes fft\.i?hfft.* istft
""")
# These have no ONNX form, and one sample each shows their refusal.
REFUSED = named(r"""
    combinations corrcoef cov erfinv gcd lcm kthvalue median nanmedian mode nonzero_static put
    linalg\.(eigh|svd) norm\.nuc nn\.functional\.pdist special\.erfcx .*embedding_bag unique_consecutive
""")
# These have many options that bear on their translation.
_MANY_OPTIONS = named(
    r".*(pool|interpolate|upsample|conv|pad|grid_sampl|attention|scatter|index|getitem|norm|arange).*"
)
# Their integers after the first are indices or counts.
_INDEXING = named(r"""
    gather take.* put scatter.* index_.* __getitem__ .*embedding.* repeat_interleave .*unpool.* tensor_split narrow.*
    searchsorted .*pow.* .*shift ldexp
""")
_COUNTING = named(r".*one_hot bincount unravel_index .*embedding.* .*pow.* .*prod lcm exp2? linspace logspace")
# Which of two values for one place is written is not defined.
_OVERWRITING = named(r"scatter put index_put index_copy .*unpool.*")
# The first traces for minutes with every axis dynamic, and the second's input would not stay sorted.
_STATIC_ONLY = named(r".*unpool.* searchsorted")
_EXPONENTIAL = named(r".*softm(ax|in) log.*exp.* .*glu")
_COMPLEX = named(r"""
    abs add sub mul div angle conj real imag view_as_real cat stack reshape view permute transpose slice unsqueeze
    squeeze roll exp mean sum matmul bmm fft\.i?fft[2n]? fft\.irfft[2n]? fft\.i?fftshift
""")
_COUNTS = {
    torch.float32: 8,
    torch.int64: 3,
    torch.bool: 2,
    torch.int32: 1,
    torch.uint8: 1,
    torch.float16: 1,
    torch.complex64: 2,
}
_TIES = (-2.5, -2, -1, -0.5, -0.0, 0.0, 0.1, 0.5, 1, 1.5, 2, 3)
_EXTREMES = (1e-8, -1e-8, 1e-3, 0.1, 1, -1, 20, -20, 60, -60, 200, -200, 1e4, -1e4)
_LARGE = (2**24 + 1, -(2**24) - 3, 40 * 1440 * 1440 + 7, 1440, -1440, 7, -3)


@functools.cache
def operators():
    """By name."""
    with quietly():
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if not _OUT_OF_SCOPE(info.name) and "triton" not in info.full_name}


def _is_elementwise(info):
    return "Ufunc" in type(info).__name__


def _calls(info, dtype):
    """As (args, kwargs)."""
    # PyTorch would search the stack for its own test class, which takes longer than all the rest.
    with quietly(), mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None):
        samples = list(itertools.islice(info.sample_inputs("cpu", dtype), 1500))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    return [call for call in calls if "norm" not in info.name or not _needs_singular_values(info, *call)]


def _needs_singular_values(info, args, kwargs):
    order = args[1] if len(args) > 1 else kwargs.get("ord")
    return info.name in ("linalg.norm", "linalg.matrix_norm") and order in (2, -2, "nuc")


def _wide_calls(info, dtype, calls):
    """An element-wise operator on enough elements for every pair of edge values, and with Python's numbers."""
    (_, *rest), options = calls[0]
    wide = [torch.testing.make_tensor(24, 24, dtype=dtype, device="cpu", low=1, high=3) for _ in range(2)]
    if "Unary" in type(info).__name__:
        return [((wide[0], *rest), options)]
    numbers = {torch.float32: (-2, 0.1), torch.int64: (3, -0.5)}.get(dtype, ())
    return [((wide[0], other), options) for other in (wide[1], *numbers)]


def _trial(info, name, call):
    leaves, tree = pytree.tree_flatten(call)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    example = tuple(leaves[place].detach().resolve_conj().contiguous() for place in places)
    is_complex = [each.is_complex() for each in example]
    operator = getattr(torch.nn.functional, info.name[14:]) if info.name.startswith("nn.functional.") else info.op

    def function(*tensors):
        filled = list(leaves)
        for place, tensor, pairs in zip(places, tensors, is_complex, strict=True):
            tensor = tensor.clone() if re.search("_norm|embedding|zero_", info.name) else tensor  # They write to it.
            filled[place] = torch.view_as_complex(tensor) if pairs else tensor
        args, kwargs = pytree.tree_unflatten(filled, tree)
        kwargs = {key: 0.0 if key == "dropout_p" else value for key, value in kwargs.items()}
        if "multi_head" in info.name:
            args = (*args[:10], 0.0, *args[11:])  # No dropout.
        if info.name == "topk":  # The order of equal elements is not defined, nor any without `sorted`.
            return operator(*args[:4])[0]
        if info.name == "unique" and kwargs.get("return_inverse") and kwargs.get("dim") is None:
            values, inverse, *counts = operator(*args, **kwargs)  # Nor is that of several NaN.
            return values, values[inverse], inverse.flatten().sort()[0], counts
        return operator(*args, **kwargs)[0] if info.name.startswith("native_") else operator(*args, **kwargs)

    example = tuple(torch.view_as_real(each) if each.is_complex() else each for each in example)
    return Trial(name, function, example, elementwise=_is_elementwise(info) and not any(is_complex))


def _drawn(like, values):
    return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), like.shape)].to(like.dtype)


def _edge(info, tensor, place, label):
    if not tensor.numel() or (info.name == "searchsorted" and place != 1):  # Its sequence must stay sorted.
        return tensor
    if tensor.dtype == torch.bool:
        return {"infinite": tensor & False, "nan": tensor | True}.get(label, torch.rand(tensor.shape) < 0.5)
    if tensor.is_floating_point():
        if label == "large":
            is_wide = tensor.dtype == torch.float32 and (_is_elementwise(info) or _EXPONENTIAL(info.name))
            return _drawn(tensor, _EXTREMES) if is_wide else -tensor
        base = _drawn(tensor, _TIES) if label == "ties" or _is_elementwise(info) else tensor
        if label == "ties" or (place and not _is_elementwise(info)):
            return base
        chosen = torch.rand(tensor.shape) < (0.3 if _is_elementwise(info) else max(0.02, 1.5 / tensor.numel()))
        return torch.where(chosen, _drawn(tensor, (math.inf, -math.inf) if label == "infinite" else (math.nan,)), base)
    if (place and _INDEXING(info.name)) or _COUNTING(info.name):
        if label == "ties" and not _OVERWRITING(info.name):
            return _drawn(tensor, tensor.flatten()[:2].tolist())
        return (
            tensor - tensor.max() - 1
            if label == "large" and not _COUNTING(info.name) and "unpool" not in info.name
            else tensor
        )
    if label == "large" and tensor.dtype == torch.int64:
        return _drawn(tensor, _LARGE)
    small = (0, 1, 2, 3, 200, 255) if tensor.dtype == torch.uint8 else (-7, -2, -1, 0, 1, 2, 3)
    return _drawn(tensor, [value for value in small if value or label == "ties"])


def _resized(tensor, sizes):
    for axis, size in enumerate(tensor.shape):
        tensor = tensor.index_select(axis, torch.arange(sizes.get(size, size)) % size)
    return tensor + torch.rand_like(tensor) if tensor.is_floating_point() else tensor


def _with_dynamic_axes(trial):
    """Axes of one size change together. A size is dynamic if PyTorch takes another in its place."""
    sizes = {size for tensor in trial.example for size in tensor.shape if size > 1}
    if not all(tensor.numel() for tensor in trial.example):
        return None

    def feeds(changes):
        return accepted(trial, {str(each): tuple(_resized(x, each) for x in trial.example) for each in changes})

    free = sorted(size for size in sizes if len(feeds([{size: size + 1}, {size: size + 2}])) == 2)
    changes = [
        {size: change(size) for size in free}
        for change in (lambda n: n + 1, lambda n: 2 * n + 3, lambda n: n - 1, lambda n: 1)
    ]
    axes = [{axis: str(size) for axis, size in enumerate(tensor.shape) if size in free} for tensor in trial.example]
    return Trial(f"{trial.name} dynamic", trial.function, trial.example, feeds(changes), axes, False) if free else None


def _is_usable(trial):
    try:
        return bool(trial.expected(trial.example)) and all(each.numel() < 20_000 for each in trial.example)
    except Exception:  # Its result is no tensor, or of a type that NumPy lacks.
        return False


def trials_of(name):
    """A seeded choice of the operator's samples in each type, and one or more of them with dynamic axes."""
    info, trials = operators()[name], []
    for dtype, count in _COUNTS.items():
        if dtype not in info.supported_dtypes("cpu") or (dtype.is_complex and not _COMPLEX(info.name)):
            continue
        # One casts negative floats, which is not defined. In the other, PyTorch rounds its positions to FP16.
        if (name, dtype) in (("arange", torch.uint8), ("grid_sampler_3d", torch.float16)):
            continue
        torch.manual_seed(0)
        calls = _calls(info, dtype)
        numbered = list(enumerate(calls))
        random.Random(name).shuffle(numbered)
        if _is_elementwise(info):
            wide = _wide_calls(info, dtype, calls)
            numbered, count = [*enumerate(wide, len(calls)), *numbered], len(wide) + 2 * (dtype == torch.float32)
        elif dtype == torch.float32 and _MANY_OPTIONS(info.name):
            count *= 3
        made = (_trial(info, f"{name} {str(dtype)[6:]} {number}", call) for number, call in numbered)
        chosen = list(itertools.islice(filter(_is_usable, made), count))
        for trial in chosen:
            labels = ("ties", "large", "infinite", "nan")
            edges = {label: tuple(_edge(info, x, k, label) for k, x in enumerate(trial.example)) for label in labels}
            trial.feeds = accepted(trial, edges)
        if dtype == torch.float32 and not _is_elementwise(info) and not _STATIC_ONLY(name):
            chosen += list(itertools.islice(filter(None, map(_with_dynamic_axes, chosen)), 1 + count // 12))
        trials += chosen
        if trials and REFUSED(name):
            return trials[:1]
    return trials
