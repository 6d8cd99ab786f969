#include "device/cuda/blas.h"

#include <bit>
#include <map>
#include <optional>
#include <tuple>

#include <cublasLt.h>
#include <dlfcn.h>

#include "base/error.h"

namespace stoker::cuda {
namespace {

void* blas_symbol(const char* name) {
  static void* const library = [] {
    const std::string file = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
    void* opened = dlopen(file.c_str(), RTLD_NOW);
    if (opened == nullptr) {
      fail(
          "cannot load cuBLASLt: {0}. Install the CUDA {1} libraries (with pip or uv: Stoker's extra "
          "`cuda{1}`), name their folder in LD_LIBRARY_PATH, or use --device cpu.",
          dlerror(), CUBLAS_VER_MAJOR);
    }
    return opened;
  }();
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("cuBLASLt lacks {}. Update the CUDA libraries.", name);
  return symbol;
}

#define STOKER_BLAS(function)                                                                    \
  [] {                                                                                           \
    static const auto pointer = reinterpret_cast<decltype(&(function))>(blas_symbol(#function)); \
    return pointer;                                                                              \
  }()

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt failed: {}.", STOKER_BLAS(cublasLtGetStatusString)(status));
}

cudaDataType blas_type(DType type) {
  return type == DType::kF32 ? CUDA_R_32F : type == DType::kBF16 ? CUDA_R_16BF : CUDA_R_8F_E4M3;
}

// Column-major, as cuBLAS sees a row-major table of `count` rows.
cublasLtMatrixLayoutOpaque_t layout(DType type, int length, int count, int stride) {
  cublasLtMatrixLayoutOpaque_t made{};
  check_blas(STOKER_BLAS(cublasLtMatrixLayoutInit_internal)(&made, sizeof made, blas_type(type), length,
                                                            count, stride));
  return made;
}

// A product in cuBLASLt's terms, where the weights are the first operand.
struct Description {
  explicit Description(const BlasProduct& product)
      : left(layout(product.weights.type, product.weights.inputs, product.weights.rows,
                    product.weights.inputs)),
        right(layout(product.input.type, product.input.inputs, product.input.rows, product.input.inputs)),
        result(layout(product.out_type, product.weights.rows, product.input.rows, product.out_columns)) {
    check_blas(STOKER_BLAS(cublasLtMatmulDescInit_internal)(&operation, sizeof operation, CUBLAS_COMPUTE_32F,
                                                            CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (product.bias != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE,
          product.has_gelu ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
    }
    if (product.weights.is_fp8_table()) set_scales(product.weights.scales, product.input.scales);
  }

  void set_scales(const RowScales& weights, [[maybe_unused]] const RowScales& input) {
    // Sums stay in the tensor cores' narrower floats, as in vLLM, unless each group's are scaled anyway.
    if (weights.per_row <= 1) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    if (weights.per_row == 0) return;
#if CUBLAS_VERSION >= 120900
    const int32_t mode = weights.per_row == 1 ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                              : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, mode);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weights.data);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input.data);
#else
    is_understood = false;
#endif
  }

  template <typename T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    is_understood &=
        STOKER_BLAS(cublasLtMatmulDescSetAttribute)(&operation, attribute, static_cast<const void*>(&value),
                                                    sizeof value) == CUBLAS_STATUS_SUCCESS;
  }

  cublasLtMatrixLayoutOpaque_t left, right, result;
  cublasLtMatmulDescOpaque_t operation{};
  bool is_understood = true;  // The library may be older than its header.
};

// Of the result's address, in bytes. cuBLASLt would assume 256.
uint32_t result_alignment(const BlasProduct& product) {
  return uint32_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(product.out) | 256);
}

auto key_of(const BlasProduct& p) {
  return std::tuple(p.input.rows, p.weights.inputs, p.weights.rows, p.weights.type, p.weights.scales.per_row,
                    p.out_type, p.out_columns, result_alignment(p), p.bias != nullptr, p.has_gelu);
}

}  // namespace

struct Blas::State {
  const std::optional<cublasLtMatmulAlgo_t>& algorithm(const BlasProduct& product, Description& description) {
    const auto [entry, is_new] = algorithms.try_emplace(key_of(product));
    if (!is_new || !description.is_understood) return entry->second;
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_alignment(product));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_alignment(product));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = STOKER_BLAS(cublasLtMatmulAlgoGetHeuristic)(
        handle, &description.operation, &description.left, &description.right, &description.result,
        &description.result, &preference, 1, &best, &found);
    if (status == CUBLAS_STATUS_SUCCESS && found > 0) entry->second = best.algo;
    return entry->second;
  }

  template <typename T>
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    check_blas(
        STOKER_BLAS(cublasLtMatmulPreferenceSetAttribute)(&preference, attribute, &value, sizeof value));
  }

  Queue queue;
  Buffer workspace;
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulPreferenceOpaque_t preference{};
  std::map<decltype(key_of({})), std::optional<cublasLtMatmulAlgo_t>> algorithms;
};

Blas::Blas(const Queue& queue) : state_(std::make_unique<State>()) {
  State& s = *state_;
  s.queue = queue;
  s.workspace = allocate_uncleared(kWorkspaceBytes);
  check_blas(STOKER_BLAS(cublasLtMatmulPreferenceInit_internal)(&s.preference, sizeof s.preference));
  s.prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // Where cuBLASLt splits the inner dimension, it would otherwise be free to add the parts up in BF16.
  s.prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // A segment of a matrix starts wherever the one before it ends.
  s.prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{16});
  check_blas(STOKER_BLAS(cublasLtCreate)(&s.handle));
}

Blas::~Blas() { STOKER_BLAS(cublasLtDestroy)(state_->handle); }

bool Blas::can_multiply(const BlasProduct& product) {
  Description description(product);
  return state_->algorithm(product, description).has_value();
}

void Blas::multiply(const BlasProduct& product) {
  State& s = *state_;
  Description description(product);
  const auto& algorithm = s.algorithm(product, description);
  if (!algorithm) {
    fail("cuBLASLt has no product of {} by {} by {}.", product.input.rows, product.weights.inputs,
         product.weights.rows);
  }
  const float one = 1;
  const float zero = 0;
  check_blas(STOKER_BLAS(cublasLtMatmul)(s.handle, &description.operation, &one, product.weights.data,
                                         &description.left, product.input.data, &description.right, &zero,
                                         product.out, &description.result, product.out, &description.result,
                                         &*algorithm, s.workspace.get(), kWorkspaceBytes, s.queue.stream));
}

}  // namespace stoker::cuda
