/* The operators without TensorRT. Every function is thread-safe, and one that returns int returns 0 on success. */
#ifndef TRTCONV_H_
#define TRTCONV_H_

#include <stddef.h>
#include <stdint.h>

#define TRTCONV_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { TRTCONV_INTS = 0, TRTCONV_FLOATS = 1, TRTCONV_TEXT = 2 };
enum { TRTCONV_FLOAT = 1, TRTCONV_INT32 = 6, TRTCONV_HALF = 10, TRTCONV_BFLOAT16 = 16 };
/* Channels-last pads axis 1 to a multiple of 8. */
enum { TRTCONV_LINEAR = 0, TRTCONV_CHANNELS_LAST = 1 };

typedef struct {
  const char* name;
  int32_t kind;
  int32_t count;
  const void* data; /* `count` of int32_t, float or char. */
} TrtconvAttribute;

typedef struct {
  void* data; /* On the device, at a multiple of 16 bytes. */
  int32_t type;
  int32_t layout;
  int32_t rank;
  int64_t shape[8];
} TrtconvTensor;

/* Forces one of the kernels that could run a layer, for tests and benchmarks. Zeros leave the choice to the library. */
typedef struct {
  int32_t tile_columns;
  int32_t splits;
  int32_t portable;
} TrtconvTactic;

typedef struct TrtconvLayer TrtconvLayer;

/* How the library was built, as in "version=0.1.0;cuda=13.0.88;codes=sm_86 compute_80". */
TRTCONV_API const char* trtconv_build_info(void);

/* Of the libraries for TensorRT, not of libtrtconv.so. Registers the plugins with the TensorRT that is in the process,
   unless they are registered. Returns null, or the reason why it cannot. */
TRTCONV_API const char* trtconv_register_plugins(void);

/* What the calling thread's latest failure was. */
TRTCONV_API const char* trtconv_last_error(void);

/* Takes the type and the attributes of a node that has been given a precision. */
TRTCONV_API int trtconv_create(const char* operator_name, const TrtconvAttribute* attributes, int32_t count,
                               TrtconvLayer** layer);
TRTCONV_API void trtconv_destroy(TrtconvLayer* layer);

/* Below, `tensors` holds the inputs that are present and then the outputs. */

/* Fills in the outputs' types, ranks and shapes. */
TRTCONV_API int trtconv_describe_outputs(const TrtconvLayer* layer, TrtconvTensor* tensors, int32_t count);
TRTCONV_API int trtconv_workspace_bytes(const TrtconvLayer* layer, const TrtconvTensor* tensors, int32_t count,
                                        size_t* bytes);
/* `stream` is a cudaStream_t, and `tactic` may be null. It neither allocates device memory nor waits. */
TRTCONV_API int trtconv_launch(const TrtconvLayer* layer, const TrtconvTensor* tensors, int32_t count, void* workspace,
                               void* stream, const TrtconvTactic* tactic);

#ifdef __cplusplus
}
#endif

#endif /* TRTCONV_H_ */
