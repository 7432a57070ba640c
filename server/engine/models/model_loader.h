#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/engine/generate/generator.h"
#include "server/engine/models/model.h"
#include "server/engine/models/model_folder.h"

namespace kernelwire {

// Turns a saved model into one that can be called: compiles it, uploads its weights, and warms it
// up or gives it its KV cache.
class ModelLoader {
 public:
  struct Options {
    bool batching = true;
    int64_t max_batch_launches = 2;  // Of one model for one tenant. See Batcher.
    // The part of the device's memory for resident tensors that KV caches leave to others.
    int64_t cache_reserve_percent = 10;
  };
  // The models that are to be loaded after this one, for which its KV cache leaves room.
  struct Followers {
    int64_t weight_bytes;
    int64_t language_models;
  };

  ModelLoader(const Generator::Context& context, const Options& options)
      : context_(context), executor_(context.executor), options_(options) {}

  // It blocks, and polls the device meanwhile.
  absl::StatusOr<std::shared_ptr<Model>> Load(const std::string& name, ModelFolder folder,
                                              const Followers& followers = {});
  absl::Status health() const { return executor_.health(); }

 private:
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> Allocate(ResidentTensor described);
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> UploadWeight(ResidentTensor described,
                                                                     ReadChunk read);
  // Each returns what the log says about the model.
  absl::StatusOr<std::string> AddGenerator(Model& model, const v1::Generation& generation,
                                           const Followers& followers);
  absl::StatusOr<std::string> AddBatcher(Model& model, const v1::SavedModel& saved);
  absl::Status WarmUp(const Model& model);
  // For a merged batch or a warm-up, which needs no admission.
  void ExecuteInternal(const Model& model, Call call);

  const Generator::Context context_;
  Executor& executor_;
  const Options options_;
};

}  // namespace kernelwire
