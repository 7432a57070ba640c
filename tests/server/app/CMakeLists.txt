kernelwire_test(app SOURCES *.cc DEPS kernelwire_app)
