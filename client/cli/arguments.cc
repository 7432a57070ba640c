// The only file that includes CLI11, which is slow to compile and reports errors by exceptions.

#include "client/cli/arguments.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "client/cli/commands.h"
#include "client/cli/option_values.h"
#include "formats/errors.h"
#include "graph/validate/fault.h"

namespace kernelwire::cli {
namespace {

constexpr absl::Duration kLongestStep = absl::Hours(24 * 30);
constexpr int kMostTokens = 1 << 24;

// NAME=VALUE
template <typename T>
Value Named(std::map<std::string, T>& to, std::string_view option) {
  return {[&to, option](std::string_view text) {
    const size_t equals = text.rfind('=');
    if (equals == std::string_view::npos) return false;
    const auto [entry, is_new] = to.try_emplace(std::string(text.substr(0, equals)));
    if (!is_new) throw CLI::ValidationError(absl::StrCat(option, " repeats ", entry->first));
    return Read(text.substr(equals + 1), entry->second);
  }};
}

// `usage` is the option and its placeholder: "--size NAME=N".
CLI::Option* Add(CLI::App& app, std::string_view usage, const Value& value,
                 const std::string& help) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(usage, ' ');
  const auto store_each = [parts, value](const CLI::results_t& texts) {
    for (const std::string& text : texts) {
      if (value.store(text)) continue;
      throw CLI::ValidationError(absl::StrCat(
          parts.first, " takes ", value.expected.empty() ? parts.second : value.expected, ", not ",
          Quoted(text)));
    }
    return true;
  };
  return app.add_option(parts.first, CLI::callback_t(store_each), help)
      ->option_text(parts.second)
      ->take_all();
}

void AddGraph(CLI::App& app, Arguments& to) {
  Add(app, "GRAPH FILE", Text(to.graph_path), "A kernelwire.v1.Graph as JSON, text or binary");
}

void AddGraphOrModel(CLI::App& app, Arguments& to) {
  AddGraph(app, to);
  Add(app, "--model NAME", Text(to.model),
      "A saved model that the server has loaded, instead of GRAPH");
  Add(app, "--size NAME=N", Named(to.sizes, "--size"), "The size of a named dimension; repeatable");
}

void AddInputs(CLI::App& app, Arguments& to) {
  AddGraphOrModel(app, to);
  Add(app, "--input [NAME=]FILE", Texts(to.inputs),
      "A .npy or .safetensors file; repeatable. Without NAME, x.npy is input x, and a "
      ".safetensors file gives every input that it names");
  Add(app, "--scalar NAME=VALUE", Named(to.scalars, "--scalar"),
      "The value of a run-time scalar; repeatable");
  app.add_flag("--convert", to.convert, "Convert inputs whose type differs from the graph's");
}

// What `load` sends, on the command line or on a line of a scenario.
void AddWorkload(CLI::App& app, Arguments& to) {
  AddInputs(app, to);
  Add(app, "--resident NAME", Texts(to.load.resident),
      "An input or output that stays on the device; repeatable");
  Add(app, "--range NAME=LOW[:HIGH]", Named(to.load.ranges, "--range"),
      "The values of a random input; repeatable. Floats are from -1 to 1 by default. A bound may "
      "use named dimensions, as in seq-1");
  Add(app, "--variants N", Between(to.load.variants, 1, 4096),
      "How many sets of random inputs to cycle through; 8 by default");
  Add(app, "--expect [NAME=]FILE", Texts(to.load.expected),
      "The right outputs, read like --input; repeatable. By default they are what the server "
      "answers before the load");
}

void AddLoad(CLI::App& app, load::Options& to) {
  Add(app, "--scenario FILE", Text(to.scenario),
      "A weighted mix of calls, instead of GRAPH. Each line is WEIGHT GRAPH OPTION...");
  Add(app, "--seed N", Between(to.seed, 0, UINT32_MAX),
      "Seeds the inputs and the arrivals; 0 by default, or a new one with --generate");

  app.option_defaults()->group("TRAFFIC");
  Add(app, "--concurrency N[,N...]", ListBetween(to.concurrencies, 1, 100'000),
      "Closed loop: a step for each number of callers; 1,4,16,64 by default");
  Add(app, "--rate N[,N...]", ListBetween(to.rates, 0.001, 1e7),
      "Open loop: a step for each number of calls a second");
  app.add_flag("--even_arrivals", to.even_arrivals,
               "Space the calls of an open loop evenly, not at random");
  Add(app, "--duration DURATION", Between(to.duration, absl::Milliseconds(1), kLongestStep),
      "The measured time of each step; 5s by default");
  Add(app, "--warmup DURATION", Between(to.warmup, absl::ZeroDuration(), kLongestStep),
      "The unmeasured time before each step; 1s by default");
  Add(app, "--connections N", Between(to.connections, 1, 256),
      "Connections to the server, each with its own threads; 4 by default");
  Add(app, "--streams N", Between(to.streams, 0, 256),
      "Streams on each connection; 0, the default, makes unary calls");
  Add(app, "--cancel_percent N", Between(to.cancel_percent, 0, 100),
      "The share of calls to cancel in flight; 0 by default");

  app.option_defaults()->group("RESULTS");
  Add(app, "--check_percent N", Between(to.check_percent, 0, 100),
      "The share of answers to check; 10 by default");
  Add(app, "--tolerance X", Between(to.tolerance, 0, 1),
      "A float's largest error, relative to its tensor's largest element; 0.01 by default");
  Add(app, "--report FILE", Text(to.report, ".json"), "Write the figures to a .json file");
  Add(app, "--plot FILE", Text(to.plot, ".svg"), "Plot latency against throughput in a .svg file");
}

void AddSampling(CLI::App& app, v1::Sampling& to) {
  using v1::Sampling;
  CLI::Option* temperature = Add(app, "--temperature X", Field(to, &Sampling::set_temperature),
                                 "0, the default, takes the likeliest token");
  Add(app, "--top_k N", Field(to, &Sampling::set_top_k), "Draw from the N likeliest tokens")
      ->needs(temperature);
  Add(app, "--top_p X", Field(to, &Sampling::set_top_p),
      "Draw from the likeliest tokens that add up to X")
      ->needs(temperature);
  Add(app, "--min_p X", Field(to, &Sampling::set_min_p),
      "Draw from the tokens that are at least X times as likely as the likeliest")
      ->needs(temperature);
  Add(app, "--repetition_penalty X", Field(to, &Sampling::set_repetition_penalty),
      "Above 1, discourages the tokens of the prompt and the output");
  Add(app, "--presence_penalty X", Field(to, &Sampling::set_presence_penalty),
      "Is subtracted from the logit of each token in the output");
  Add(app, "--frequency_penalty X", Field(to, &Sampling::set_frequency_penalty),
      "The same, for each time that it is there");
  Add(app, "--logit_bias ID=X", ByToken(*to.mutable_logit_bias()),
      "Is added to a token's logit, and -inf bans it; repeatable");
}

void AddGenerate(CLI::App& app, Arguments& to) {
  using Request = v1::GenerateRequest;
  Request& request = to.generation;
  Add(app, "--model NAME", Text(to.model), "A language model that the server has loaded")
      ->required();
  Add(app, "--prompt ID[,ID...]", Tokens(*request.mutable_prompt()), "Token ids; repeatable")
      ->required();
  Add(app, "--max_new_tokens N", Field(request, &Request::set_max_new_tokens),
      "By default, as many as there is room for");
  Add(app, "--stop_tokens ID[,ID...]", Tokens(*request.mutable_stop_tokens()),
      "They end the output, as the model's own do");
  app.add_flag_callback(
      "--ignore_model_stop_tokens", [&request] { request.set_ignore_model_stop_tokens(true); },
      "Go on after the model's own stop tokens");
  Add(app, "--logprobs N", Field(request, &Request::set_logprobs),
      "Print each token's log-probability, and those of the N likeliest tokens");
  app.add_flag("--json", to.json, "Print each message from the server as JSON");

  app.option_defaults()->group("SAMPLING");
  AddSampling(app, *request.mutable_sampling());
  Add(app, "--seed N", Field(*request.mutable_sampling(), &v1::Sampling::set_seed),
      "Makes the draws repeatable");
}

// The options of `load --generate`. They follow the others of `load`.
void AddPrompts(CLI::App& app, Arguments& to) {
  app.option_defaults()->group("GENERATION");
  const auto choose = [&app, &load = to.load] {
    load.generate = true;
    // The server's prefix cache may still have the prompts of the last run.
    if (app.count("--seed") == 0) load.seed = std::random_device()();
  };
  CLI::Option* generate =
      app.add_flag_callback(
             "--generate", choose,
             "Generate from the language model that --model names, with random prompts")
          ->option_text(" ")
          ->excludes("--scenario", "--size", "--input", "--scalar", "--convert", "--resident",
                     "--range", "--variants", "--expect", "--streams", "--check_percent",
                     "--tolerance");
  Add(app, "--vocabulary N", Between(to.load.vocabulary, 1, INT32_MAX),
      "The prompts' tokens are below N; by default, the size of the model's vocabulary");
  Add(app, "--bound_plan_id ID", Text(to.load.bound_plan_id),
      "A language model that a client has made under its lease, instead of --model")
      ->needs("--vocabulary")
      ->excludes("--model");
  Add(app, "--prompt_tokens N", Between(to.load.prompt_tokens, 1, kMostTokens),
      "The length of each prompt; 128 by default");
  Add(app, "--shared_tokens N", Between(to.load.shared_tokens, 0, kMostTokens),
      "How many of those are a prefix that all prompts share; 0 by default");
  Add(app, "--new_tokens N", Between(to.load.new_tokens, 1, kMostTokens),
      "The length of each output, whatever the model's stop tokens; 128 by default");
  AddSampling(app, *to.generation.mutable_sampling());
  for (CLI::Option* option : app.get_options()) {
    if (option != generate && option->get_group() == generate->get_group()) option->needs(generate);
  }
}

void AddConnection(CLI::App& app, Arguments& to) {
  client::ClientOptions& options = to.client_options;
  const auto timeout = [&options](std::string_view text) {
    if (!Read(text, options.call_timeout)) return false;
    options.connect_timeout = std::min(options.connect_timeout, options.call_timeout);
    return options.call_timeout > absl::ZeroDuration();
  };
  const auto use_tls = [&options]() -> client::TlsOptions& {
    return options.tls ? *options.tls : options.tls.emplace();
  };
  const auto tls = [use_tls](std::string client::TlsOptions::* field) {
    return Value{[=](auto text) { return Read(text, use_tls().*field); }};
  };
  app.option_defaults()->group("CONNECTION");
  Add(app, "--server HOST:PORT", Text(to.server), "The server; 127.0.0.1:50051 by default");
  Add(app, "--timeout DURATION", {timeout, "a duration such as 30s or 500ms"},
      "The longest wait for each call, such as 30s. By default `load` waits 10s, or 5m with "
      "--generate, and the other commands without limit");
  app.add_flag_callback("--tls", use_tls, "Use TLS. Each --tls_ option implies it");
  Add(app, "--tls_ca FILE", tls(&client::TlsOptions::ca_file),
      "The authorities that may sign the server's certificate, as PEM");
  Add(app, "--tls_cert FILE", tls(&client::TlsOptions::cert_file),
      "This client's certificate chain, for mutual TLS");
  Add(app, "--tls_key FILE", tls(&client::TlsOptions::key_file), "The key of that certificate");
  Add(app, "--tls_server_name NAME", tls(&client::TlsOptions::server_name),
      "The name in the server's certificate, if that is not HOST");
  Add(app, "--token_file FILE", Text(options.token_file),
      "A file with a bearer token. By default the token is $KERNELWIRE_TOKEN, if set");
  app.add_flag("--allow_plaintext_token", options.allow_plaintext_token,
               "Send the token without TLS, even beyond loopback");
}

void AddCommands(CLI::App& app, Arguments& to) {
  const auto add = [&](const std::string& name, decltype(to.command) command,
                       const std::string& summary, std::string_view example) -> CLI::App& {
    return *app.add_subcommand(name, summary)
                ->group("COMMANDS")
                ->footer(absl::StrCat("Example: kernelwire ", name, " ", example))
                ->callback([&to, command] { to.command = command; });
  };
  AddGraph(add("validate", Validate, "Checks a graph, without a server, and lists every fault.",
               "graph.json"),
           to);

  CLI::App& explain = add("explain", Explain, "Shows which kernels a graph gets, and why.",
                          "graph.json --target h100 --size tokens=16");
  AddGraphOrModel(explain, to);
  const std::vector<std::string> targets = ExplainTargets();
  const std::string choices = "one of " + absl::StrJoin(targets, ", ");
  const auto is_target = [&to, targets](std::string_view text) {
    return Read(text, to.target) && std::ranges::count(targets, text) > 0;
  };
  CLI::Option* target = Add(explain, "--target DEVICE", {is_target, choices},
                            "Plan here, with no server and no GPU, for " + choices);
  explain.add_flag("--all", to.all,
                   "List every input and every step. By default views are left out, and a layer "
                   "that repeats is listed once");
  explain.add_flag("--json", to.json, "Print the whole plan as JSON");
  AddConnection(explain, to);
  target->excludes("--model", "--server");

  CLI::App& run =
      add("run", Run, "Runs a graph or a saved model once, on .npy or .safetensors files.",
          "graph.json --input x.npy --input weights.safetensors --output y.npy");
  AddInputs(run, to);
  Add(run, "--output [NAME=]FILE", Texts(to.outputs),
      "A .npy or .safetensors file to write; repeatable. Without NAME, it gets every output. NAME "
      "may be an input that the graph updates");
  run.add_flag("--timings", to.timings, "Print where the server spent the call's time");
  AddConnection(run, to);

  CLI::App& load =
      add("load", Load, "Measures latency and throughput under load, and checks the answers.",
          "graph.json --size tokens=16 --resident w --rate 1000,2000,4000 --plot load.svg");
  AddWorkload(load, to);
  AddLoad(load, to.load);
  AddPrompts(load, to);
  AddConnection(load, to);

  CLI::App& generate =
      add("generate", Generate, "Continues a prompt, and prints the tokens as they come.",
          "--model llama --prompt 1,450,7483 --max_new_tokens 20 --temperature 0.7");
  AddGenerate(generate, to);
  AddConnection(generate, to);

  for (CLI::App* command :
       {&add("load_model", LoadModel, "Has a server load or reload a model from its --model_dir.",
             "llama"),
        &add("unload_model", UnloadModel, "Has a server unload a model.", "llama")}) {
    Add(*command, "MODEL NAME", Text(to.model), "The name of the model's folder")->required();
    AddConnection(*command, to);
  }

  CLI::App& info = add("info", Info, "Shows a server's device, memory, plan cache and limits.",
                       "--server 127.0.0.1:50051");
  info.add_flag("--json", to.json, "Print the server's answer as JSON");
  AddConnection(info, to);
}

// The error for a word that `command` has no use for.
absl::Status Unexpected(const CLI::App& command, const std::string& word) {
  const std::string option = word.substr(0, word.find('='));
  if (!word.starts_with('-')) {
    const bool has_commands = !command.get_subcommands({}).empty();
    return Invalid(has_commands ? "unknown command " : "unexpected argument ", Quoted(word));
  }
  if (option == "--token") {
    return Invalid("other users can see a command line: use --token_file or KERNELWIRE_TOKEN");
  }
  CLI::App all;
  Arguments unused;
  AddCommands(all, unused);
  const auto takes_it = [&](CLI::App* other) { return other->get_option_no_throw(option); };
  if (all.get_subcommands(takes_it).empty()) return Invalid("unknown option ", option);
  if (!command.get_subcommands({}).empty()) return Invalid(option, " must follow the command");
  return Invalid(command.get_name(), " does not take ", option);
}

// Fills `to`, which the options of `app` refer to.
absl::Status Parse(CLI::App& app, const std::vector<std::string>& words, Arguments& to) {
  std::vector<std::string> stack;  // CLI11 reads from the back.
  for (auto word = words.rbegin(); word != words.rend(); ++word) {
    // After "--model=", CLI11 would take the next word for the value.
    const bool has_empty_value = word->starts_with("--") && word->find('=') == word->size() - 1;
    if (has_empty_value) stack.emplace_back();
    stack.push_back(word->substr(0, word->size() - (has_empty_value ? 1 : 0)));
  }
  try {
    app.parse(stack);
  } catch (const CLI::CallForVersion& version) {
    to.help = absl::StrCat(version.what(), "\n");
  } catch (const CLI::CallForHelp&) {
    to.help = app.help();
  } catch (const CLI::ArgumentMismatch&) {
    return Invalid(words.back(), " needs a value");
  } catch (const CLI::ParseError& error) {
    return Invalid(error.what());
  }
  if (!to.help.empty()) return absl::OkStatus();

  CLI::App& command = app.get_subcommands().empty() ? app : *app.get_subcommands()[0];
  for (const CLI::App* part : {&app, &command}) {
    for (const std::string& word : part->remaining()) {
      if (word != "--") return Unexpected(*part, word);
    }
  }
  if (to.load.generate && to.model.empty() && to.load.bound_plan_id.empty()) {
    return Invalid("--generate requires --model or --bound_plan_id");
  }
  const bool needs_graph = command.get_option_no_throw("GRAPH") != nullptr && to.model.empty() &&
                           to.load.scenario.empty() && !to.load.generate;
  if (needs_graph && to.graph_path.empty()) {
    return Invalid(command.get_name(), " needs a GRAPH file");
  }
  if (!needs_graph && !to.graph_path.empty()) return Unexpected(command, to.graph_path);
  return absl::OkStatus();
}

absl::Status CheckTraffic(const load::Options& load) {
  if (!load.rates.empty() && !load.concurrencies.empty()) {
    return Invalid("give --rate for an open loop or --concurrency for a closed one, not both");
  }
  if (load.even_arrivals && load.rates.empty()) return Invalid("--even_arrivals needs --rate");
  if (load.shared_tokens > load.prompt_tokens) {
    return Invalid("--shared_tokens are part of a prompt, which has ", load.prompt_tokens,
                   ": raise --prompt_tokens");
  }
  if (load.cancel_percent > 0 && load.streams > 0) {
    return Invalid("--cancel_percent needs unary calls: a call on a stream cannot be cancelled");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Arguments> ParseCommandLine(std::vector<std::string> words) {
  if (!words.empty() && words[0] == "help") words[0] = "--help";

  CLI::App app("Checks, explains, runs and load-tests graphs and models.", "kernelwire");
  app.allow_extras()->require_subcommand(0, 1);
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "kernelwire " KERNELWIRE_VERSION, "Print the version");
  app.footer("`kernelwire COMMAND --help` lists a command's options.");
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.get_formatter()->column_width(32);
  app.get_formatter()->long_option_alignment_ratio(6.0F / 32);
  app.get_formatter()->enable_footer_formatting(false);
  Arguments arguments;
  AddCommands(app, arguments);

  ABSL_RETURN_IF_ERROR(Parse(app, words, arguments));
  if (!arguments.help.empty()) return arguments;
  if (arguments.command == nullptr) return Invalid("no command was given");
  ABSL_RETURN_IF_ERROR(CheckTraffic(arguments.load));
  return arguments;
}

absl::StatusOr<Arguments> ParseScenarioLine(const std::vector<std::string>& words) {
  CLI::App app("", "a scenario's line");
  app.allow_extras()->set_help_flag();
  Arguments arguments;
  AddWorkload(app, arguments);
  ABSL_RETURN_IF_ERROR(Parse(app, words, arguments));
  return arguments;
}

}  // namespace kernelwire::cli
