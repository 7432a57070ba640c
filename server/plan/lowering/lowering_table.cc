#include "server/plan/lowering/lowering_table.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "absl/base/no_destructor.h"
#include "server/plan/lowering/common/copies.h"
#include "server/plan/lowering/cpu/lowerings.h"
#include "server/plan/lowering/cuda/lowerings.h"

namespace kernelwire {
namespace {

std::vector<Lowering> Join(std::initializer_list<Lowerings> families) {
  std::vector<Lowering> table;
  for (const Lowerings family : families) table.insert(table.end(), family.begin(), family.end());
  return table;
}

}  // namespace

Lowerings LoweringTable(DeviceKind kind) {
  static const absl::NoDestructor kCpu(
      Join({cpu::MatmulLowerings(), cpu::GroupedMatmulLowerings(), cpu::AttentionLowerings(),
            cpu::ElementwiseLowerings(), cpu::RowwiseLowerings(), cpu::TopKLowerings(),
            cpu::CumsumLowerings(), cpu::IndexingLowerings(), CopyLowerings()}));
  static const absl::NoDestructor kCuda(
      Join({cuda::HopperLinearLowerings(), cuda::SampleLowerings(), cuda::HopperFusedRowLowerings(),
            cuda::HopperRopeLowerings(), cuda::MatmulLowerings(), cuda::GroupedMatmulLowerings(),
            cuda::AttentionLowerings(), cuda::ElementwiseLowerings(), cuda::RowwiseLowerings(),
            cuda::TopKLowerings(), cuda::CumsumLowerings(), cuda::IndexingLowerings(),
            CopyLowerings()}));
  return kind == DeviceKind::kCuda ? *kCuda : *kCpu;
}

std::vector<std::string_view> KernelNames(DeviceKind kind) {
  std::vector<std::string_view> names;
  for (const Lowering& lowering : LoweringTable(kind)) names.push_back(lowering.kernel);
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace kernelwire
