find_package(prometheus-cpp CONFIG REQUIRED)

kernelwire_library(telemetry HEADERS rpc SOURCES *.cc
  DEPS kernelwire_engine gRPC::grpc++ nlohmann_json::nlohmann_json prometheus-cpp::core
       absl::log absl::log_initialize)

# Only monitor.cc includes cpp-httplib. Its CMake target would also link TLS and compression.
find_path(KERNELWIRE_HTTPLIB_INCLUDE httplib.h REQUIRED)
target_include_directories(kernelwire_telemetry SYSTEM PRIVATE ${KERNELWIRE_HTTPLIB_INCLUDE})
set_property(SOURCE monitor.cc PROPERTY COMPILE_DEFINITIONS
  CPPHTTPLIB_LISTEN_BACKLOG=SOMAXCONN CPPHTTPLIB_ALLOW_LF_AS_LINE_TERMINATOR)
