// A library loaded at run time, so that building needs no SDK.
#pragma once

#include <dlfcn.h>

#include <string>

#include "trtcompile/errors.h"

namespace trtcompile {

/// Never unloaded: objects that point into it may live until the process ends.
class SharedLibrary {
 public:
  SharedLibrary(const std::string& path, const std::string& fix)
      : path_(path), fix_(fix), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw TensorRTError("Could not load " + std::string(dlerror()) + ". " + fix);
  }

  template <class Signature>
  Signature* function(const char* name) const {
    void* address = dlsym(handle_, name);
    if (!address) throw TensorRTError(path_ + " has no function " + name + ". " + fix_);
    return reinterpret_cast<Signature*>(address);
  }

 private:
  std::string path_, fix_;
  void* handle_;
};

}  // namespace trtcompile
