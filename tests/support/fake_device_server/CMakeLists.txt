kernelwire_program(fake-device-server HEADERS rpc SOURCES *.cc
  DEPS kernelwire_app kernelwire_standard_protos)
