#pragma once

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernelwire/v1/service.pb.h"
#include "server/rpc/transport/rpc.h"

namespace kernelwire {

// What one message of a stream asks for.
struct StreamedCall {
  // An error is answered in its place.
  absl::StatusOr<v1::ExecuteStreamRequest> request = v1::ExecuteStreamRequest();
  absl::AnyInvocable<grpc::ByteBuffer(absl::StatusOr<v1::ExecuteResponse>)> to_answer;
};

// Parses the message that has come.
using ParseMessage = absl::FunctionRef<absl::Status(google::protobuf::MessageLite&)>;
// An error ends the stream, after the answers to the calls before it.
using ReadCall = absl::StatusOr<StreamedCall> (*)(const ModelRepository&, ParseMessage);

// For a two-way stream whose calls are pipelined and answered in order.
Route::Factory CallStreamFactory(ReadCall read_call);

}  // namespace kernelwire
