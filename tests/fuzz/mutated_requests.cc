// Sends mutated graphs with hostile calls to a server, and prints "outcome NAME" for each and
// "kernel NAME" for what it ran. Each trial depends on its number alone, so one can be repeated.
// test_mutated_requests.py runs it.

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "graph/ir/graph.h"
#include "graph/validate/fault.h"
#include "grpcpp/grpcpp.h"
#include "kernelwire/v1/service.grpc.pb.h"
#include "tests/fuzz/graph_mutator.h"
#include "tests/fuzz/graph_seeds.h"
#include "tests/fuzz/trial.h"

namespace kernelwire::fuzz {
namespace {

class RemoteService final : public Service {
 public:
  explicit RemoteService(const std::string& address) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ = v1::KernelService::NewStub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  }

  absl::StatusOr<v1::CompileResponse> Call(const v1::CompileRequest& request) override {
    return Unary(&Stub::Compile, request);
  }
  absl::StatusOr<v1::OpenLeaseResponse> Call(const v1::OpenLeaseRequest& request) override {
    return Unary(&Stub::OpenLease, request);
  }
  absl::StatusOr<v1::UploadResponse> Call(const v1::UploadRequest& request) override {
    grpc::ClientContext context;
    v1::UploadResponse response;
    const auto writer = stub_->Upload(&context, &response);
    writer->WriteLast(request, {});
    return Result(writer->Finish(), response);
  }
  absl::StatusOr<v1::BindResponse> Call(const v1::BindRequest& request) override {
    return Unary(&Stub::Bind, request);
  }
  absl::StatusOr<v1::ExecuteResponse> Call(const v1::ExecuteRequest& request) override {
    return Unary(&Stub::Execute, request);
  }
  absl::StatusOr<v1::CloseLeaseResponse> Call(const v1::CloseLeaseRequest& request) override {
    return Unary(&Stub::CloseLease, request);
  }

 private:
  using Stub = v1::KernelService::Stub;

  template <typename Response>
  static absl::StatusOr<Response> Result(const grpc::Status& status, const Response& response) {
    if (status.ok()) return response;
    return FromRpcDetails(status.error_code(), status.error_message(), status.error_details());
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request) {
    grpc::ClientContext context;
    Response response;
    return Result((*stub_.*method)(&context, request, &response), response);
  }

  std::unique_ptr<Stub> stub_;
};

// Without coverage to guide it, it mostly takes back the mutations that make a graph invalid.
v1::Graph MutatedGraph(const std::vector<v1::Graph>& seeds, Random& random) {
  const bool must_be_valid = !random.OneIn(5);
  v1::Graph graph = random.Pick(seeds);
  while (must_be_valid && !Graph::Create(graph).ok()) graph = random.Pick(seeds);
  for (int64_t left = 1 + random.Below(5); left > 0; --left) {
    v1::Graph mutated = graph;
    MutateGraph(mutated, random);
    if (!must_be_valid || Graph::Create(mutated).ok()) graph = mutated;
  }
  return graph;
}

int Main(const std::string& address, int64_t first, int64_t count) {
  RemoteService service(address);
  const std::vector<v1::Graph> ops = OpSeeds();
  const std::vector<v1::Graph> layers = LayerSeeds();
  for (int64_t trial = first; trial < first + count; ++trial) {
    Random random(trial);
    const v1::Graph graph = MutatedGraph(random.OneIn(3) ? ops : layers, random);
    const absl::StatusOr<Outcome> outcome = RunTrial(service, graph, random);
    if (!outcome.ok()) {
      std::cerr << "trial " << trial << ": " << outcome.status() << "\n"
                << graph.ShortDebugString() << "\n";
      return EXIT_FAILURE;
    }
    std::cout << "outcome " << outcome->name << "\n";
    for (const std::string& kernel : outcome->kernels) std::cout << "kernel " << kernel << "\n";
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace kernelwire::fuzz

int main(int argc, char** argv) {
  int64_t first = 0;
  int64_t count = 0;
  QCHECK(argc == 4 && absl::SimpleAtoi(argv[2], &first) && absl::SimpleAtoi(argv[3], &count))
      << "usage: mutated_requests HOST:PORT FIRST_TRIAL COUNT";
  return kernelwire::fuzz::Main(argv[1], first, count);
}
