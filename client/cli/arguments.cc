#include "client/cli/arguments.h"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "formats/tensors/errors.h"
#include "graph/validate/fault.h"

namespace kernelwire::cli {
namespace {

enum class Group { kNone, kConnecting, kLoad };
using enum Group;

struct Option {
  const char* name;
  std::string_view value;  // Empty for a switch.
  std::string_view help;
  Group group = kNone;
};

constexpr auto kOptions = std::to_array<Option>({
    {"model", "NAME", "a saved model that the server has loaded, instead of GRAPH"},
    {"input", "[NAME=]FILE",
     "a .npy or .safetensors file; repeatable. Without NAME, x.npy is\n"
     "input x, and a .safetensors file gives every input that it names"},
    {"scalar", "NAME=VALUE", "a run-time value; repeatable"},
    {"size", "NAME=N", "the size of a named dimension; repeatable"},
    {"output", "[NAME=]FILE",
     "a .npy or .safetensors file to write; repeatable. Without NAME, it\n"
     "gets every output. NAME may be an input that the graph updates"},
    {"convert", "", "convert inputs whose type differs from the graph's"},
    {"timings", "", "print where the server spent the call's time"},
    {"json", "", "print the server's answer as JSON"},
    {"resident", "NAME", "an input or output that stays on the device; repeatable", kLoad},
    {"range", "NAME=LOW[:HIGH]",
     "what a random input holds; repeatable. Floats are from -1 to 1 by\n"
     "default. A bound may use named dimensions, as in seq-1",
     kLoad},
    {"variants", "N", "how many sets of random inputs take turns; 8 by default", kLoad},
    {"scenario", "FILE", "a weighted mix, instead of GRAPH. Each line is WEIGHT GRAPH OPTION...",
     kLoad},
    {"seed", "N", "seeds the inputs and the arrivals", kLoad},
    {"concurrency", "N[,N...]",
     "closed loop: a step for each number of callers; 1,4,16,64 by default", kLoad},
    {"rate", "N[,N...]", "open loop: a step for each number of calls a second", kLoad},
    {"even_arrivals", "", "space the calls of an open loop evenly, not at random", kLoad},
    {"duration", "DURATION", "the measured time of each step; 5s by default", kLoad},
    {"warmup", "DURATION", "the time before that; 1s by default", kLoad},
    {"connections", "N", "each with threads of its own; 4 by default", kLoad},
    {"streams", "N", "on each connection; 0, the default, makes unary calls", kLoad},
    {"cancel_percent", "N", "the share of calls to cancel on their way", kLoad},
    {"check_percent", "N", "the share of answers to check; 10 by default", kLoad},
    {"expect", "[NAME=]FILE",
     "the right outputs, read like --input; repeatable. Without it, they\n"
     "are what the server answers before the load",
     kLoad},
    {"tolerance", "X", "a float's error, over its tensor's largest element; 0.01 by default",
     kLoad},
    {"report", "FILE", "a .json file for the figures", kLoad},
    {"plot", "FILE", "a .svg file for latency against throughput", kLoad},
    {"server", "HOST:PORT", "the server; 127.0.0.1:50051 by default", kConnecting},
    {"timeout", "DURATION",
     "the longest wait for each call, such as 30s; by default, 10s under\nload and else no limit",
     kConnecting},
    {"tls", "", "use TLS, as each of the next four does too", kConnecting},
    {"tls_ca", "FILE", "the authorities that may sign the server's certificate, as PEM",
     kConnecting},
    {"tls_cert", "FILE", "this client's certificate chain, for mutual TLS", kConnecting},
    {"tls_key", "FILE", "its key", kConnecting},
    {"tls_server_name", "NAME", "the name in the server's certificate, if that is not HOST",
     kConnecting},
    {"token_file", "FILE", "holds a bearer token; without it, KERNELWIRE_TOKEN may", kConnecting},
    {"allow_plaintext_token", "", "send the token without TLS, even beyond loopback", kConnecting},
    {"help", "", "print this"},
    {"version", "", "print the version"},
});

bool Takes(const Command& command, const Option& option) {
  return (option.group == kConnecting && command.connects) ||
         (option.group == kLoad && command.takes_load_options) ||
         absl::c_linear_search(command.options, option.name);
}

void ApplyTls(std::string_view name, std::string_view value, client::ClientOptions& options) {
  client::TlsOptions& tls = options.tls ? *options.tls : options.tls.emplace();
  if (name == "tls_ca") tls.ca_file = value;
  if (name == "tls_cert") tls.cert_file = value;
  if (name == "tls_key") tls.key_file = value;
  if (name == "tls_server_name") tls.server_name = value;
}

absl::Status Apply(const Option& option, std::string_view value, Arguments& arguments) {
  const std::string_view name = option.name;
  const auto malformed = [&] {
    return Invalid("--", name, " takes ", option.value, ", not ", Quoted(value));
  };
  if (!option.value.empty() && value.empty()) return malformed();
  if (option.group == kLoad) return arguments.load.Set(name, value);
  const size_t equals = value.rfind('=');
  const std::string key(value.substr(0, equals));
  const std::string_view text = equals == std::string_view::npos ? "" : value.substr(equals + 1);

  if (name == "server") {
    arguments.server = value;
  } else if (name == "timeout") {
    client::ClientOptions& options = arguments.client_options;
    if (!absl::ParseDuration(value, &options.call_timeout) ||
        options.call_timeout <= absl::ZeroDuration()) {
      return Invalid("--timeout takes a duration such as 30s or 500ms, not ", Quoted(value));
    }
    options.connect_timeout = std::min(options.connect_timeout, options.call_timeout);
  } else if (name.starts_with("tls")) {
    ApplyTls(name, value, arguments.client_options);
  } else if (name == "token_file") {
    arguments.client_options.token_file = value;
  } else if (name == "model") {
    arguments.model = value;
  } else if (name == "input") {
    arguments.inputs.emplace_back(value);
  } else if (name == "output") {
    arguments.outputs.emplace_back(value);
  } else if (name == "scalar") {
    if (text.empty()) return malformed();
    if (!arguments.scalars.emplace(key, text).second) return Invalid("--scalar repeats ", key);
  } else if (name == "size") {
    int64_t size = 0;
    if (!absl::SimpleAtoi(text, &size)) return malformed();
    if (!arguments.sizes.emplace(key, size).second) return Invalid("--size repeats ", key);
  }
  arguments.convert |= name == "convert";
  arguments.client_options.allow_plaintext_token |= name == "allow_plaintext_token";
  arguments.timings |= name == "timings";
  arguments.json |= name == "json";
  arguments.help |= name == "help";
  arguments.version |= name == "version";
  return absl::OkStatus();
}

bool IsTokenOption(std::string_view word) { return word.substr(0, word.find('=')) == "--token"; }

// Returns the options that it found, and leaves `optind` at the first other word.
absl::StatusOr<std::vector<Option>> ParseOptions(int argc, char** argv, Arguments& arguments) {
  std::vector<option> table;
  for (const Option& entry : kOptions) {
    const int code = 256 + static_cast<int>(table.size());
    table.push_back({entry.name, entry.value.empty() ? no_argument : required_argument, {}, code});
  }
  table.emplace_back();

  std::vector<Option> found;
  optind = 0;  // Starts afresh: each line of a scenario is parsed too.
  for (int code = 0; (code = getopt_long(argc, argv, ":h", table.data(), nullptr)) != -1;) {
    if (code == ':') return Invalid(argv[optind - 1], " needs a value");
    if (code == '?' && optopt > 0 && optopt < 256) {
      return Invalid("unknown option -", std::string(1, static_cast<char>(optopt)));
    }
    if (code == '?') return Invalid("unknown option ", argv[optind - 1]);
    if (code == 'h') {
      arguments.help = true;
      continue;
    }
    const Option& entry = kOptions[code - 256];
    // It abbreviates --token_file, whose errors would print the token as a path.
    if (IsTokenOption(argv[optarg == argv[optind - 1] ? optind - 2 : optind - 1])) {
      return Invalid("other users can see a command line: use --token_file or KERNELWIRE_TOKEN");
    }
    ABSL_RETURN_IF_ERROR(Apply(entry, optarg != nullptr ? optarg : "", arguments));
    found.push_back(entry);
  }
  return found;
}

}  // namespace

absl::StatusOr<Arguments> ParseArguments(std::span<const Command> commands, int argc, char** argv) {
  Arguments arguments;
  ABSL_ASSIGN_OR_RETURN(const auto options, ParseOptions(argc, argv, arguments));
  std::span<char*> words(argv + optind, argv + argc);
  if (!words.empty() && std::string_view(words[0]) == "help") {
    arguments.help = true;
    words = words.subspan(1);
  }
  if (!words.empty()) {
    const auto command = std::ranges::find(commands, std::string_view(words[0]), &Command::name);
    if (command == commands.end()) return Invalid("unknown command ", Quoted(words[0]));
    arguments.command = &*command;
  }
  if (arguments.help || arguments.version) return arguments;
  if (words.empty()) return Invalid("no command was given");

  const Command& command = *arguments.command;
  for (const Option& option : options) {
    if (!Takes(command, option)) return Invalid(command.name, " does not take --", option.name);
  }
  ABSL_RETURN_IF_ERROR(arguments.load.Check());
  const bool needs_graph =
      command.takes_graph && arguments.model.empty() && arguments.load.scenario.empty();
  const size_t word_count = needs_graph ? 2 : 1;
  if (words.size() < word_count) return Invalid(command.name, " needs a GRAPH file");
  if (words.size() > word_count) return Invalid("unexpected argument ", Quoted(words[word_count]));
  if (needs_graph) arguments.graph_path = words[1];
  return arguments;
}

std::string Help(std::span<const Command> commands) {
  std::string text = "usage: kernelwire COMMAND [GRAPH] [OPTION...]\n\n";
  for (const Command& command : commands) {
    absl::StrAppendFormat(&text, "  %-10s%s\n", command.name, command.summary);
  }
  return text + "\n`kernelwire COMMAND --help` lists a command's options.\n";
}

std::string Help(const Command& command) {
  std::string text = absl::StrFormat(
      "usage: kernelwire %s%s%s\n\n%s\n", command.name, command.takes_graph ? " GRAPH" : "",
      command.options.empty() ? "" : " [OPTION...]", command.summary);
  if (command.takes_graph) text += "GRAPH is a kernelwire.v1.Graph as JSON, text or binary.\n";
  if (!command.options.empty()) text += "\n";
  for (const Option& option : kOptions) {
    if (!Takes(command, option)) continue;
    absl::StrAppendFormat(&text, "  --%-23s%s\n", absl::StrCat(option.name, " ", option.value),
                          absl::StrReplaceAll(option.help, {{"\n", "\n" + std::string(27, ' ')}}));
  }
  return absl::StrCat(text, "\nexample: kernelwire ", command.name, " ", command.example, "\n");
}

}  // namespace kernelwire::cli
