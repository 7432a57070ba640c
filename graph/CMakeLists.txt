kernelwire_library(graph HEADERS messages
  SOURCES *.h *.cc
  DEPS kernelwire_proto absl::flat_hash_map absl::statusor absl::status_macros absl::strings OpenSSL::Crypto
       utf8_range::utf8_validity)
