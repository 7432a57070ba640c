#include "client/cpp/bindings.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "graph/ir/data_type.h"

namespace kernelwire::client {

Bindings& Bindings::Add(const TensorKey& key, const HostTensor& data) {
  v1::TensorData& proto = *NewBinding(key).mutable_data();
  proto.set_data_type(ToProto(data.type));
  proto.mutable_dims()->Assign(data.dims.begin(), data.dims.end());
  proto.set_raw(data.bytes);
  return *this;
}

Bindings& Bindings::Add(const TensorKey& key, const ResidentTensor& tensor) {
  return Add(key, tensor.View(/*dims=*/{}));
}

Bindings& Bindings::Add(const TensorKey& key, v1::TensorView view) {
  *NewBinding(key).mutable_resident() = std::move(view);
  return *this;
}

Bindings& Bindings::AddFloat(const TensorKey& key, double value) {
  NewBinding(key).mutable_scalar()->set_float64(value);
  return *this;
}

Bindings& Bindings::AddInteger(const TensorKey& key, int64_t value) {
  NewBinding(key).mutable_scalar()->set_int64(value);
  return *this;
}

Bindings& Bindings::AddBool(const TensorKey& key, bool value) {
  NewBinding(key).mutable_scalar()->set_boolean(value);
  return *this;
}

Bindings& Bindings::SetSize(std::string_view dim_name, int64_t size) {
  (*request_.mutable_dim_sizes())[dim_name] = size;
  return *this;
}

Bindings& Bindings::ReturnTimings() {
  request_.set_return_timings(true);
  return *this;
}

v1::Binding& Bindings::NewBinding(const TensorKey& key) {
  v1::Binding& binding = *request_.add_bindings();
  if (const auto* name = std::get_if<std::string>(&key)) {
    binding.set_name(*name);
  } else {
    binding.set_uid(std::get<int64_t>(key));
  }
  return binding;
}

Result Result::FromProto(const v1::ExecuteResponse& response) {
  Result result{.cache_hit = response.cache_hit()};
  if (response.has_timings()) result.timings = response.timings();
  for (const v1::ExecuteResponse::Output& output : response.outputs()) {
    const v1::TensorData& data = output.data();
    result.outputs.emplace(
        output.name().empty() ? TensorKey(output.uid()) : TensorKey(output.name()),
        HostTensor{kernelwire::FromProto(data.data_type()),
                   {data.dims().begin(), data.dims().end()},
                   data.raw()});
  }
  return result;
}

}  // namespace kernelwire::client
