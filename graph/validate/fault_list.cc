#include "graph/validate/fault_list.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace kernelwire {

void FaultList::Add(Reason reason, std::string field, std::string message) {
  if (++count_ <= kMaxFaults) faults_.push_back({reason, std::move(field), std::move(message)});
}

absl::Status FaultList::ToStatus() const {
  std::vector<Fault> faults = faults_;
  if (count_ > kMaxFaults) {
    faults.push_back(
        {Reason::kInvalidGraph, "", absl::StrCat("and ", count_ - kMaxFaults, " more faults")});
  }
  return kernelwire::ToStatus(faults);
}

void FaultScope::Add(Reason reason, std::string_view field, std::string_view message) const {
  Fault fault = Describe(reason, field, message);
  faults_->Add(reason, std::move(fault.field), std::move(fault.message));
}

Fault FaultScope::Describe(Reason reason, std::string_view field, std::string_view message) const {
  std::string path = index_ == kNoIndex ? "" : EntryLabel(list_, index_, "");
  absl::StrAppend(&path, path.empty() || field.empty() ? "" : ".", field);
  return {reason, std::move(path), absl::StrCat(EntryLabel(list_, index_, name_), ": ", message)};
}

std::string EntryLabel(std::string_view list, int index, std::string_view name) {
  std::string label(list);
  if (index != FaultScope::kNoIndex) absl::StrAppend(&label, "[", index, "]");
  if (!name.empty()) absl::StrAppend(&label, " ", Quoted(name));
  return label;
}

}  // namespace kernelwire
