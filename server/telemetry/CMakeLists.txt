find_package(prometheus-cpp CONFIG REQUIRED)

kernelwire_library(telemetry HEADERS rpc SOURCES *.cc
  DEPS kernelwire_engine gRPC::grpc++ nlohmann_json::nlohmann_json prometheus-cpp::core
       absl::log absl::log_initialize)
