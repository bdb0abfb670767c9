"""Runs the command with somebody else's plugin, TheirNMS, which is registered when their library is loaded.

The plugin is written in Python. Its library only calls the function whose address is in THEIR_REGISTRATION.
"""

import ctypes
import os

import numpy as np
import tensorrt_rtx as trt

from trtconv import cli


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self):
        for base in type(self).__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace, self.num_outputs = "TheirNMS", "1", "", 1

    def get_capability_interface(self, kind):
        return self

    def get_output_data_types(self, types):
        return types[:1]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position, ports, input_count):
        return ports[position].desc.type == trt.float32 and ports[position].desc.format == trt.TensorFormat.LINEAR

    def configure_plugin(self, inputs, outputs):
        print("TheirNMS was configured with", inputs[0].desc.type.name)

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([])

    def clone(self):
        return Plugin()


class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = "TheirNMS", "1", ""
        field = trt.PluginField("keep", np.zeros(1, np.int32), trt.PluginFieldType.INT32)
        self.field_names = trt.PluginFieldCollection([field])

    def create_plugin(self, name, fields, phase):
        print("TheirNMS was given", *(f"{field.name}={field.data[0]}" for field in fields))
        return Plugin()


if __name__ == "__main__":
    creator = Creator()
    register = ctypes.CFUNCTYPE(None)(lambda: trt.get_plugin_registry().register_creator(creator, ""))
    os.environ["THEIR_REGISTRATION"] = str(ctypes.cast(register, ctypes.c_void_p).value)
    cli.main()
