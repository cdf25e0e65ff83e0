// Values for Transformer Engine's kernels. Each function here calls the real one, with all its checks, and
// then has simulated_gpu/transformer_engine.py compute what its kernels would. Its GEMMs get theirs from
// cublas.cpp.
#include <dlfcn.h>
#include <transformer_engine/cast.h>
#include <transformer_engine/fused_rope.h>
#include <transformer_engine/normalization.h>
#include <transformer_engine/recipe.h>
#include <transformer_engine/swizzle.h>
#include <transformer_engine/transpose.h>

#include <tuple>

#include "simulator.h"

using namespace simulator;

namespace {

// These two are mirrored in Python. They are copies, since a graph outlives the library's handles.
struct Tensor {
  int64_t scaling;
  NVTEBasicTensor parts[kNVTENumTensorParams];
};

struct Call {
  const char* name;
  const Tensor* tensors;
  size_t tensor_count;
  const double* numbers;
  size_t number_count;
};

void (*compute)(const Call*);

void* find(const char* name) {
  return dlsym(dlopen("libtransformer_engine.so", RTLD_NOW | RTLD_NOLOAD), name);
}
#define REAL(name)                                                           \
  [] {                                                                       \
    static const auto real = reinterpret_cast<decltype(&name)>(find(#name)); \
    return real;                                                             \
  }()

// A call's tensors and its numbers, each in their order.
struct Arguments {
  std::vector<Tensor> tensors;
  std::vector<double> numbers;

  void add(double number) { numbers.push_back(number); }
  void add(cudaStream_t) {}

  void add(NVTETensor handle) {
    Tensor& tensor = tensors.emplace_back();
    if (!handle) return;
    tensor.scaling = REAL(nvte_tensor_scaling_mode)(handle);
    for (int part = 0; part < kNVTENumTensorParams; ++part)
      tensor.parts[part] = REAL(nvte_get_tensor_param)(handle, NVTETensorParam(part));
  }
};

// Both are `void*`, so this tells a configuration from a tensor.
struct Config {
  NVTEQuantizationConfig handle;

  operator NVTEQuantizationConfig() const { return handle; }

  template <class Value>
  Value get(NVTEQuantizationConfigAttribute name) const {
    Value value{};
    size_t written;
    if (handle) REAL(nvte_get_quantization_config_attribute)(handle, name, &value, sizeof value, &written);
    return value;
  }
};

template <class Value>
void add(Arguments& arguments, Value value) {
  arguments.add(value);
}

void add(Arguments& arguments, Config config) {
  if (config.get<NVTETensor>(kNVTEQuantizationConfigNoopTensor))
    fault("casts that a flag can skip are not simulated");
  arguments.add(config.get<bool>(kNVTEQuantizationConfigForcePow2Scales));
  arguments.add(config.get<float>(kNVTEQuantizationConfigAmaxEpsilon));
  arguments.add(config.get<int>(kNVTEQuantizationConfigFloat8BlockScaleTensorFormat));
}

// The last argument is the stream.
template <class Function, class... Values>
void substitute(const char* name, Function real, Values... values) {
  {
    Substitution substitution;
    real(values...);
    if (!substitution.is_needed() || !computes_everything()) return;
  }
  Arguments all;
  (add(all, values), ...);
  auto run = [name, all] {
    const Call call{name, all.tensors.data(), all.tensors.size(), all.numbers.data(), all.numbers.size()};
    compute(&call);
  };
  run_on(std::get<sizeof...(values) - 1>(std::tuple(values...)), {name, {}, run});
}
#define SUBSTITUTE(name, ...) substitute(#name, REAL(name), __VA_ARGS__)

}  // namespace

extern "C" {

void simulated_set_transformer_engine(void (*function)(const Call*)) { compute = function; }

void nvte_compute_amax_with_config(const NVTETensor x, NVTETensor out, const NVTEQuantizationConfig config,
                                   cudaStream_t stream) {
  SUBSTITUTE(nvte_compute_amax_with_config, x, out, Config{config}, stream);
}

void nvte_compute_scale_from_amax(NVTETensor out, const NVTEQuantizationConfig config, cudaStream_t stream) {
  SUBSTITUTE(nvte_compute_scale_from_amax, out, Config{config}, stream);
}

void nvte_quantize_v2(const NVTETensor x, NVTETensor out, const NVTEQuantizationConfig config,
                      cudaStream_t stream) {
  SUBSTITUTE(nvte_quantize_v2, x, out, Config{config}, stream);
}

void nvte_quantize_dbias(const NVTETensor x, NVTETensor out, NVTETensor sums, NVTETensor workspace,
                         cudaStream_t stream) {
  SUBSTITUTE(nvte_quantize_dbias, x, out, sums, workspace, stream);
}

void nvte_transpose(const NVTETensor x, NVTETensor out, cudaStream_t stream) {
  SUBSTITUTE(nvte_transpose, x, out, stream);
}

void nvte_swap_first_dims(const NVTETensor x, NVTETensor out, cudaStream_t stream) {
  SUBSTITUTE(nvte_swap_first_dims, x, out, stream);
}

void nvte_swizzle_scaling_factors(const NVTETensor x, NVTETensor out, cudaStream_t stream) {
  SUBSTITUTE(nvte_swizzle_scaling_factors, x, out, stream);
}

void nvte_layernorm_fwd(const NVTETensor x, const NVTETensor gain, const NVTETensor shift, const float eps,
                        NVTETensor out, NVTETensor mean, NVTETensor rstd, NVTETensor workspace,
                        const int multiprocessors, const bool zero_centered, cudaStream_t stream) {
  SUBSTITUTE(nvte_layernorm_fwd, x, gain, shift, eps, out, mean, rstd, workspace, multiprocessors,
             zero_centered, stream);
}

void nvte_layernorm_bwd(const NVTETensor dy, const NVTETensor x, const NVTETensor mean, const NVTETensor rstd,
                        const NVTETensor gain, NVTETensor dx, NVTETensor d_gain, NVTETensor d_shift,
                        NVTETensor workspace, const int multiprocessors, const bool zero_centered,
                        cudaStream_t stream) {
  SUBSTITUTE(nvte_layernorm_bwd, dy, x, mean, rstd, gain, dx, d_gain, d_shift, workspace, multiprocessors,
             zero_centered, stream);
}

void nvte_rmsnorm_fwd(const NVTETensor x, const NVTETensor gain, const float eps, NVTETensor out,
                      NVTETensor rstd, NVTETensor workspace, const int multiprocessors,
                      const bool zero_centered, cudaStream_t stream) {
  SUBSTITUTE(nvte_rmsnorm_fwd, x, gain, eps, out, rstd, workspace, multiprocessors, zero_centered, stream);
}

void nvte_rmsnorm_bwd(const NVTETensor dy, const NVTETensor x, const NVTETensor rstd, const NVTETensor gain,
                      NVTETensor dx, NVTETensor d_gain, NVTETensor workspace, const int multiprocessors,
                      const bool zero_centered, cudaStream_t stream) {
  SUBSTITUTE(nvte_rmsnorm_bwd, dy, x, rstd, gain, dx, d_gain, workspace, multiprocessors, zero_centered,
             stream);
}

// The two directions take the same arguments.
#define ROTATION(name)                                                                                    \
  void name(const NVTETensor x, const NVTETensor edges, const NVTETensor angles, const NVTETensor starts, \
            NVTETensor out, const NVTE_QKV_Format format, const bool interleaved, const int cp_size,      \
            const int cp_rank, const int s, const int b, const int h, const int d, const int turned,      \
            const int s_stride, const int b_stride, const int h_stride, const int d_stride,               \
            cudaStream_t stream) {                                                                        \
    SUBSTITUTE(name, x, edges, angles, starts, out, format, interleaved, cp_size, cp_rank, s, b, h, d,    \
               turned, s_stride, b_stride, h_stride, d_stride, stream);                                   \
  }
ROTATION(nvte_fused_rope_forward)
ROTATION(nvte_fused_rope_backward)

}  // extern "C"
