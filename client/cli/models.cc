// The generate, load_model and unload_model commands.

#include <cerrno>
#include <cstdio>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/print.h"
#include "client/cpp/client.h"

namespace kernelwire::cli {
namespace {

absl::StatusOr<client::Client> Connect(const Arguments& arguments) {
  return client::Client::Connect(arguments.server, arguments.client_options);
}

// A line for each token: "17", or with log-probabilities "17 -0.25 17=-0.25 4=-1.75".
absl::Status PrintTokens(const v1::GenerateResponse& message) {
  for (int i = 0; i < message.tokens_size(); ++i) {
    absl::PrintF("%d", message.tokens(i));
    if (i < message.logprobs_size()) {
      const v1::GenerateResponse::Logprobs& scores = message.logprobs(i);
      absl::PrintF(" %g", scores.logprob());
      for (int top = 0; top < scores.top_tokens_size(); ++top) {
        absl::PrintF(" %d=%g", scores.top_tokens(top), scores.top_logprobs(top));
      }
    }
    absl::PrintF("\n");
  }
  return absl::OkStatus();
}

}  // namespace

// An interrupt ends the process, and the server cancels the call when its connection closes.
absl::Status Generate(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const client::Client client, Connect(arguments));
  ABSL_ASSIGN_OR_RETURN(const client::LanguageModel model,
                        client.GetLanguageModel(arguments.model));
  absl::Status printed;
  const auto print = [&](const v1::GenerateResponse& message) {
    printed = arguments.json ? PrintJson(message) : PrintTokens(message);
    if (std::fflush(stdout) != 0) printed = absl::ErrnoToStatus(errno, "cannot print the tokens");
    return printed.ok();
  };
  ABSL_ASSIGN_OR_RETURN(const v1::GenerateResponse whole,
                        model.Generate(arguments.generation, print));
  ABSL_RETURN_IF_ERROR(printed);
  const v1::GenerateResponse::Usage& usage = whole.usage();
  absl::FPrintF(stderr, "kernelwire: ended by %s; tokens: %d prompt, %d cached, %d new\n",
                whole.finish_reason() == v1::FINISH_REASON_STOP ? "a stop token" : "length",
                usage.prompt_tokens(), usage.cached_tokens(), usage.new_tokens());
  return absl::OkStatus();
}

absl::Status LoadModel(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const client::Client client, Connect(arguments));
  return client.LoadModel(arguments.model);
}

absl::Status UnloadModel(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const client::Client client, Connect(arguments));
  return client.UnloadModel(arguments.model);
}

}  // namespace kernelwire::cli
