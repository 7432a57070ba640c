kernelwire_library(trials HEADERS messages
  SOURCES *_mutator.cc graph_seeds.cc hostile_call.cc trial.cc ../graph/ops/op_case*.cc
  DEPS kernelwire_graph)
kernelwire_library(graph_target HEADERS messages
  SOURCES graph_target.cc DEPS kernelwire_trials kernelwire_engine)
kernelwire_library(file_targets HEADERS messages SOURCES file_targets.cc DEPS kernelwire_tensor_files)

kernelwire_test(fuzz SOURCES fuzz_test.cc DEPS kernelwire_graph_target kernelwire_file_targets)
kernelwire_program(mutated_requests HEADERS rpc
  SOURCES mutated_requests.cc DEPS kernelwire_trials kernelwire_proto_grpc)

function(add_fuzzer name target library)
  kernelwire_program(${name}_fuzzer HEADERS basics SOURCES libfuzzer.cc DEPS ${library})
  set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
  target_compile_definitions(${name}_fuzzer PRIVATE KERNELWIRE_FUZZ_TARGET=${target})
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
endfunction()

if(KERNELWIRE_SANITIZER STREQUAL address)
  add_fuzzer(graph GraphTarget kernelwire_graph_target)
  add_fuzzer(npy NpyTarget kernelwire_file_targets)
  add_fuzzer(safetensors SafetensorsTarget kernelwire_file_targets)
endif()
