kernelwire_library(engine HEADERS messages SOURCES *.cc DEPS kernelwire_plan OpenSSL::Crypto)
