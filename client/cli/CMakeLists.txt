kernelwire_program(kernelwire HEADERS messages SOURCES *.cc
  DEPS kernelwire_client absl::log_globals absl::log_initialize nlohmann_json::nlohmann_json)
set_property(SOURCE main.cc PROPERTY COMPILE_DEFINITIONS KERNELWIRE_VERSION="${PROJECT_VERSION}")
