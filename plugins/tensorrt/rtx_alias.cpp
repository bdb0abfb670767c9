// Built as an empty library with the SONAME libtensorrt_rtx.so, which depends on libtensorrt_rtx.so.1.
//
// TensorRT-RTX's ONNX parser opens the unversioned name, which its wheel lacks, and aborts the process if that fails.
// Once this library is loaded, the parser gets it, and finds TensorRT's symbols through the dependency.
