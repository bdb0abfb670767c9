"""Holds our use of TensorRT against the real Python bindings that `import tensorrt` finds. It builds nothing.

The names and the calls are read from our source. A variable's name gives its class.
"""

import ast
import inspect
import re
import threading
from functools import reduce
from pathlib import Path

import pytest

import trtconv
from trtconv.building.backend import get_backend
from trtconv.building.builder_settings import BuilderSettings
from trtconv.building.progress import make_monitor, progress_bar
from trtconv.operators import OPERATORS
from trtconv.runtime.execution_context import _make_allocator

FILES = (
    "building/backend.py", "building/layer_timer.py", "building/logger.py", "building/network.py", "building/plan.py",
    "building/builder_settings.py", "building/timing_cache.py",
    "building/progress.py", "runtime/layers.py", "runtime/execution_context.py", "runtime/plan_file.py",
)  # fmt: skip
CLASSES = {
    "builder": "Builder", "cache": "ITimingCache", "config": "IBuilderConfig", "engine": "ICudaEngine",
    "execution": "IExecutionContext", "inspector": "EngineInspector", "network": "INetworkDefinition",
    "parser": "OnnxParser", "profile": "IOptimizationProfile", "registry": "IPluginRegistry", "runtime": "Runtime",
    "tensor": "ITensor", "error": "ParserError", "formats": "TensorFormat",
}  # fmt: skip
NOT_TENSORRTS = {"network.missing_plugins", "network.parse", "tensor.get", "error.strerror"}
ONLY_FOR_8 = {"pin_fp32_layers", "_drop_missing_libraries", "registry.plugin_creator_list"}

backend = get_backend()
trt = backend.trt
HAS_ATTENTION = not trt.__version__.startswith("10.3")
assert not HAS_ATTENTION or (trt.IAttentionInputLayer.attention and trt.IAttention.decomposable.fset)


def path_in_tensorrt(node):
    """Such as ["Builder", "create_network"], or None."""
    text = ast.unparse(node).removeprefix("self.")
    if not re.fullmatch(r"[\w.]+", text) or text in NOT_TENSORRTS | ONLY_FOR_8:
        return None
    parts = text.split(".")
    if "trt" in parts[:-1]:
        return parts[parts.index("trt") + 1 :]
    return [CLASSES[parts[0]], parts[1]] if parts[0] in CLASSES and len(parts) == 2 else None


def takes(function, count):
    """By the signatures that pybind11 writes into a docstring."""
    for listed in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__, re.MULTILINE):
        parameters = [text for text in re.split(r", (?=\w+: )", listed) if text and not text.startswith("self")]
        if sum(" = " not in text for text in parameters) <= count <= len(parameters):
            return True
    return False


def visit(node, used):
    if isinstance(node, ast.FunctionDef) and node.name in {*ONLY_FOR_8, "_allow_unfused_attention"}:
        return
    target = node.func if isinstance(node, ast.Call) else node
    if isinstance(target, ast.Attribute) and (path := path_in_tensorrt(target)):
        found = reduce(getattr, path, trt)
        used.add(".".join(path))
        if target is not node and path[-1] != "__init__" and "__version__" not in path:
            function = found.__init__ if inspect.isclass(found) else found
            starred = any(isinstance(argument, ast.Starred) for argument in node.args)
            assert starred or takes(function, len(node.args)), f"{ast.unparse(node)}: {function.__doc__}"
    for child in ast.iter_child_nodes(node):
        visit(child, used)


used = set()
for file in FILES:
    visit(ast.parse(Path(trtconv.__file__).parent.joinpath(file).read_text()), used)
assert {"Builder.build_serialized_network", "IExecutionContext.execute_async_v3", "OnnxParser"} <= used
assert takes(trt.IExecutionContext.set_tensor_address, 2) and takes(trt.IOptimizationProfile.set_shape, 4)
assert all(takes(kind.__init__, 1) for kind in (trt.Builder, trt.Runtime))
assert hasattr(trt.IExecutionContext, "profiler") and hasattr(trt.IProfiler, "report_layer_time")
# These flags are looked up with a default, which has to be the right reading of their absence.
assert hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED") or backend.major >= 11
assert hasattr(trt.BuilderFlag, "TF32")
assert {"IBuilderConfig.set_memory_pool_limit", "IBuilderConfig.builder_optimization_level"} <= used
assert {"BuilderFlag.VERSION_COMPATIBLE", "IBuilderConfig.hardware_compatibility_level", "ITimingCache.combine"} <= used
assert trt.IBuilderConfig.builder_optimization_level.fset and trt.IBuilderConfig.hardware_compatibility_level.fset
assert trt.Runtime.engine_host_code_allowed.fset
BuilderSettings("1G", 5, True, "ampere-plus").require_in(backend)
if trt.__version__.startswith("10.3"):
    with pytest.raises(trtconv.Error, match=r"10\.3.* does not have --hardware-compatibility same-compute-capability"):
        BuilderSettings(hardware_compatibility="same-compute-capability").require_in(backend)
else:
    BuilderSettings(hardware_compatibility="same-compute-capability").require_in(backend)

# Our subclasses, called from C++ through their base classes where the bindings allow that.
trt.ILogger.log(backend.logger, trt.ILogger.Severity.ERROR, "a complaint")
assert backend.take_errors() == "a complaint"
cancelled = threading.Event()
monitor = make_monitor(trt, progress_bar(False), cancelled)
trt.IProgressMonitor.phase_start(monitor, "phase", "", 2)
assert trt.IProgressMonitor.step_complete(monitor, "phase", 0)
cancelled.set()
assert not trt.IProgressMonitor.step_complete(monitor, "phase", 1)
trt.IProgressMonitor.phase_finish(monitor, "phase")
allocator = _make_allocator(trt, None)
assert isinstance(allocator, trt.IOutputAllocator)
# The bindings look these up by name, and list them only in their documentation.
assert all(name in trt.IOutputAllocator.__doc__ for name in ("reallocate_output", "notify_shape"))

assert {operator.node_type for operator in OPERATORS} <= backend.plugin_names()
if not trtconv.device.cuda.has_gpu():  # The lean library would give a broken object, and crash.
    for make in (backend.runtime, lambda: backend.with_builder(print)):
        with pytest.raises(trtconv.Error, match="GPU"):
            make()
print(f"{backend.name}: {len(used)} names")
