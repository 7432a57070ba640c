#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "graph/validate/fault.h"

namespace kernelwire {

// Collects the faults that validation finds. Beyond kMaxFaults it only counts them.
class FaultList {
 public:
  static constexpr int64_t kMaxFaults = 100;

  void Add(Reason reason, std::string field, std::string message);

  int64_t count() const { return count_; }
  absl::Status ToStatus() const;

 private:
  std::vector<Fault> faults_;
  int64_t count_ = 0;
};

// Adds faults about one tensor or node, each with its path and name. It copies no text.
class FaultScope {
 public:
  static constexpr int kNoIndex = -1;

  FaultScope(FaultList& faults, std::string_view list, int index, std::string_view name)
      : faults_(&faults), list_(list), index_(index), name_(name) {}

  // `field` is relative to the tensor or node, and may be empty.
  void Add(Reason reason, std::string_view field, std::string_view message) const;
  Fault Describe(Reason reason, std::string_view field, std::string_view message) const;

  // Of the whole list.
  int64_t count() const { return faults_->count(); }

 private:
  FaultList* faults_;
  std::string_view list_;
  int index_;
  std::string_view name_;
};

// `nodes[2] "project"`, or `nodes[2]` if it has no name.
std::string EntryLabel(std::string_view list, int index, std::string_view name);

}  // namespace kernelwire
