find_package(re2 CONFIG REQUIRED)

kernelwire_library(tensor_files HEADERS messages SOURCES *.cc
  DEPS kernelwire_graph absl::cord nlohmann_json::nlohmann_json re2::re2)
