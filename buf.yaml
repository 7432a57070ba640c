version: v2
modules:
  - path: proto
    lint:
      use:
        - STANDARD
      ignore:
        - proto/gateway # Its names are the gateway's.
        - proto/inference # Its names are the Open Inference Protocol's.
    breaking:
      use:
        - FILE
  # Messages of gRPC's own packages, whose names are not ours to choose.
  - path: server/rpc
    lint:
      use:
        - BASIC
      except:
        - DIRECTORY_SAME_PACKAGE
        - PACKAGE_DIRECTORY_MATCH
