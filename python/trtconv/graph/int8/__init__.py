"""Graphs with Q/DQ pairs: a QuantizeLinear and a DequantizeLinear before each input of an INT8 layer."""
