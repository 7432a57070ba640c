#include "client/cli/run/outputs.h"

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/element.h"
#include "client/cli/signature.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "formats/tensors/files.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/safetensors.h"
#include "graph/ir/shape.h"

namespace kernelwire::cli {
namespace {

constexpr int64_t kSummaryElements = 16;

absl::Status CheckOutputFile(const Signature& signature, const std::filesystem::path& path,
                             const std::vector<TensorId>& tensors) {
  if (path.extension() != ".npy" && path.extension() != ".safetensors") {
    return Invalid(path.string(), ": an output file's name ends in .npy or .safetensors");
  }
  if (path.extension() == ".npy" && tensors.size() != 1) {
    return Invalid(path.string(), ": a .npy file holds one tensor, but would get ",
                   NamesOf(signature, tensors), "; write NAME= before it, or use .safetensors");
  }
  return CheckWritable(path);
}

}  // namespace

absl::Status CheckWritable(const std::filesystem::path& path) {
  if (access((path.parent_path() / ".").c_str(), W_OK) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
}

absl::StatusOr<OutputFiles> PlanOutputFiles(const Signature& signature,
                                            const Arguments& arguments) {
  std::vector<TensorId> written(signature.outputs().begin(), signature.outputs().end());
  written.insert(written.end(), signature.updated().begin(), signature.updated().end());

  OutputFiles files;
  for (const std::string& argument : arguments.outputs) {
    ABSL_ASSIGN_OR_RETURN(const NamedFile file, ParseNamedFile(signature, written, argument));
    std::vector<TensorId>& tensors = files[file.path.lexically_normal()];
    if (file.tensor) {
      tensors.push_back(*file.tensor);
    } else {
      tensors.insert(tensors.end(), signature.outputs().begin(), signature.outputs().end());
    }
  }
  for (const auto& [path, tensors] : files) {
    ABSL_RETURN_IF_ERROR(CheckOutputFile(signature, path, tensors));
  }
  return files;
}

absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::map<std::string, HostTensor> tensors) {
  const bool is_npy = path.extension() == ".npy";
  for (auto& [name, tensor] : tensors) {
    if (is_npy ? NpyHas(tensor.type) : SafetensorsHas(tensor.type)) continue;
    const DataType wider = IsFloat(tensor.type) ? DataType::kFloat32 : DataType::kInt8;
    absl::FPrintF(stderr, "kernelwire: %s gets %s as %v, which holds %v exactly\n", path.string(),
                  name, wider, tensor.type);
    ABSL_ASSIGN_OR_RETURN(tensor, Convert(tensor, wider));
  }
  return ReplaceFile(
      path, is_npy ? SerializeNpy(tensors.begin()->second) : SerializeSafetensors(tensors));
}

std::string Summarize(const std::string& name, const HostTensor& tensor) {
  std::string text =
      absl::StrCat(name, ": ", tensor.type, " [", absl::StrJoin(tensor.dims, ", "), "]");
  const int64_t count = Shape(tensor.dims).Product().value_or(0);
  const std::string head(tensor.bytes.Subcord(0, BytesOf(tensor.type, kSummaryElements)));
  for (int64_t i = 0; i < count && i < kSummaryElements; ++i) {
    text += i == 0 ? " = " : ", ";
    text += IsFloat(tensor.type) ? absl::StrCat(LoadElement<double>(head.data(), tensor.type, i))
                                 : absl::StrCat(LoadElement<int64_t>(head.data(), tensor.type, i));
  }
  return count > kSummaryElements ? text + ", ..." : text;
}

}  // namespace kernelwire::cli
