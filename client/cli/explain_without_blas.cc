// The planner's CPU steps call OpenBLAS, which starts a thread for each core as soon as it is
// loaded. The command plans steps and never runs one. With these definitions the linker leaves the
// library out, and so every command starts without that cost.

#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void cblas_sgemm() { std::abort(); }
void cblas_sgemv() { std::abort(); }
void cblas_dgemm() { std::abort(); }
void cblas_dgemv() { std::abort(); }
void openblas_set_num_threads() { std::abort(); }
}
// NOLINTEND(readability-identifier-naming)
