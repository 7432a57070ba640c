#include "server/app/serve.h"

int main(int argc, char** argv) { return kernelwire::Serve(argc, argv); }
