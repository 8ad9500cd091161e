// cuSOLVER's dense solvers. PyTorch asks for the size of a workspace and hands it over from its own allocator.
//
// NVIDIA publishes no formula for those sizes. Each is estimated from what the algorithm has to hold: a copy of the
// matrix for a factorisation, and a few copies with the vectors for an iterative decomposition. The terms
// that grow with one side alone, or not at all, are from an H100 with CUDA 13.0: see benchmarks/real_card.
#include <limits.h>

#include "inert.h"

bool oomless_has_solved;  // read from Python, which says that the workspaces are estimates

int cusolverDnCreate(void **out) { return oomless_has_solved = true, *out = new_handle(), 0; }
CREATES(cusolverDnCreateParams) CREATES(cusolverDnCreateGesvdjInfo) CREATES(cusolverDnCreateSyevjInfo)
SUCCEEDS(cusolverDnDestroy) SUCCEEDS(cusolverDnDestroyParams) SUCCEEDS(cusolverDnDestroyGesvdjInfo)
SUCCEEDS(cusolverDnDestroySyevjInfo) SUCCEEDS(cusolverDnSetStream) SUCCEEDS(cusolverDnXgesvdjSetMaxSweeps)
SUCCEEDS(cusolverDnXgesvdjSetSortEig) SUCCEEDS(cusolverDnXgesvdjSetTolerance) SUCCEEDS(cusolverDnXsyevjSetSortEig)

static size_t factorisation(size_t m, size_t n) { return m * n; }
static size_t eigenvectors(size_t n) { return 4 * n * n; }
static size_t reflections(size_t m, size_t n) { return 1024 * n + (1 << 19); }
static size_t small_eigenvectors(size_t n) { return eigenvectors(n) + 768 * n + (1 << 16); }  // 256 KiB for a 3 × 3
static size_t singular_vectors(size_t m, size_t n) { return 2 * m * n + 2 * (m < n ? m * m : n * n); }
static size_t panel(size_t m, size_t n) { return 256 * (m < n ? n : m); }

// ---- The calls with a type in their name count in elements.

static int answer(int *out, size_t elements) { return *out = elements < INT_MAX ? (int)elements + 1 : INT_MAX, 0; }

#define SOLVER(name, elements, ...) \
  LAUNCHES(cusolverDn##name) int cusolverDn##name##_bufferSize(Any handle, __VA_ARGS__) { return answer(out, elements); }

// In a real type, "symmetric" and "orthogonal" stand where a complex type has "Hermitian" and "unitary".
#define SOLVERS(T, sy, or) \
  LAUNCHES(cusolverDn##T##getrs) LAUNCHES(cusolverDn##T##potrs) \
  LAUNCHES(cusolverDn##T##potrfBatched) LAUNCHES(cusolverDn##T##potrsBatched) \
  SOLVER(T##getrf, factorisation(m, n), int m, int n, Any a, Any lda, int *out) \
  SOLVER(T##geqrf, reflections(m, n), int m, int n, Any a, Any lda, int *out) \
  SOLVER(T##potrf, factorisation(n, n), Any uplo, int n, Any a, Any lda, int *out) \
  SOLVER(T##sytrf, factorisation(n, n), int n, Any a, Any lda, int *out) \
  SOLVER(T##or##gqr, factorisation(m, n), int m, int n, Any k, Any a, Any lda, Any tau, int *out) \
  SOLVER(T##or##mqr, factorisation(m, n), Any side, Any trans, int m, int n, Any k, Any a, Any lda, Any tau, Any c, \
         Any ldc, int *out) \
  SOLVER(T##sy##evd, eigenvectors(n), Any jobz, Any uplo, int n, Any a, Any lda, Any w, int *out) \
  SOLVER(T##sy##evj, eigenvectors(n), Any jobz, Any uplo, int n, Any a, Any lda, Any w, int *out) \
  SOLVER(T##sy##evjBatched, batch * eigenvectors(n), Any jobz, Any uplo, int n, Any a, Any lda, Any w, int *out, \
         Any params, int batch) \
  SOLVER(T##gesvd, singular_vectors(m, n), int m, int n, int *out) \
  SOLVER(T##gesvdj, singular_vectors(m, n) + panel(m, n), Any jobz, Any econ, int m, int n, Any a, Any lda, Any s, \
         Any u, Any ldu, Any v, Any ldv, int *out) \
  SOLVER(T##gesvdjBatched, batch * singular_vectors(m, n), Any jobz, int m, int n, Any a, Any lda, Any s, Any u, \
         Any ldu, Any v, Any ldv, int *out, Any params, int batch) \
  SOLVER(T##gesvdaStridedBatched, batch * singular_vectors(m, n), Any jobz, Any rank, int m, int n, Any a, Any lda, \
         Any a_stride, Any s, Any s_stride, Any u, Any ldu, Any u_stride, Any v, Any ldv, Any v_stride, int *out, int batch)

SOLVERS(S, sy, or) SOLVERS(D, sy, or) SOLVERS(C, he, un) SOLVERS(Z, he, un)

// ---- The generic calls count in bytes, on the card and on the host.

static size_t element_bytes(int type) {
  enum { FLOAT = 0, COMPLEX_DOUBLE = 5 };  // the others are a double and a complex float
  return type == FLOAT ? 4 : type == COMPLEX_DOUBLE ? 16 : 8;
}

#define SIZES size_t *card_bytes, size_t *host_bytes
#define GENERIC(name, elements, ...)                              \
  LAUNCHES(cusolverDnX##name)                                     \
  int cusolverDnX##name##_bufferSize(Any handle, __VA_ARGS__) {   \
    return *host_bytes = 0, *card_bytes = (elements) * element_bytes(type), 0; \
  }

LAUNCHES(cusolverDnXpotrs)
GENERIC(geqrf, reflections(m, n), Any params, int64_t m, int64_t n, int type, Any a, Any lda, Any tau_type, Any tau,
        Any compute_type, SIZES)
GENERIC(potrf, factorisation(n, n), Any params, Any uplo, int64_t n, int type, Any a, Any lda, Any compute_type, SIZES)
GENERIC(sytrs, factorisation(n, columns), Any uplo, int64_t n, int64_t columns, int type, Any a, Any lda, Any pivots,
        Any b_type, Any b, Any ldb, SIZES)
GENERIC(syevd, eigenvectors(n), Any params, Any jobz, Any uplo, int64_t n, int type, Any a, Any lda, Any w_type, Any w,
        Any compute_type, SIZES)
GENERIC(syevBatched, batch * small_eigenvectors(n), Any params, Any jobz, Any uplo, int64_t n, int type, Any a, Any lda,
        Any w_type, Any w, Any compute_type, SIZES, int64_t batch)
GENERIC(geev, eigenvectors(n), Any params, Any jobvl, Any jobvr, int64_t n, int type, Any a, Any lda, Any w_type, Any w,
        Any vl_type, Any vl, Any ldvl, Any vr_type, Any vr, Any ldvr, Any compute_type, SIZES)
