kernelwire_test(client SOURCES *.cc DEPS kernelwire_client)
add_dependencies(client_test kernelwire-server)
