# Everything that builds, tests and lints kernelwire. `./dev` creates it outside the checkout.
name: kernelwire
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. Clang compiles the C++; GCC brings the standard library and hosts nvcc.
  - clangxx=22.1
  - lld=22.1
  - compiler-rt=22.1
  - gxx_linux-64=14
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - patchelf=0.19
  - xz=5.8
  # CUDA
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cuobjdump
  - cuda-nvtx-dev
  - libcublas-dev=13.1.0.3
  - cutlass=4.3.5
  # C++ libraries
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - libabseil=20260526
  - openblas=0.3.34
  - cli11=2.7
  - cpp-httplib=0.43
  - nlohmann_json=3.12
  - prometheus-cpp=1.3
  - gperftools=2.18
  - zlib=1.3
  - gtest=1.17
  - gmock=1.17
  # The Python client
  - python=3.11
  - grpcio=1.83.1
  - protobuf=7.35.1
  - numpy=2
  - ml_dtypes=0.5
  - safetensors=0
  - huggingface_hub=1
  - tqdm=4
  - onnx=1.22
  - jinja2=3
  # Tests and their references
  - pytest=9
  - pytest-timeout=2
  - pytest-xdist=3
  - pytorch-cpu=2.13
  - transformers=5.17
  - grpcurl=1.9
  - openai=2
  - prometheus_client=0
  - pip
  - setuptools
  # What the deployment files are tested with
  - nginx=1.31
  - kubernetes-server=1.34
  - kubernetes-client=1.34
  - etcd=3.4
  - docker-compose=5
  - prometheus=2
  - pyyaml=6
  # Linters
  - clang-tools=22.1
  - buf=1.66
  - shellcheck=0.11
  - actionlint=1.7
  - ruff=0.16
  - mypy=2.3
  - types-protobuf
  # Not on conda-forge, or too old there: PyTorch's ONNX exporter, and the OpenAI gateway
  - pip:
      - onnxscript==0.7.2
      - grpcio-health-checking==1.83.1 # For smg. A later one would replace grpcio.
      - smg==1.13.0
      - smg-grpc-proto==0.4.28
