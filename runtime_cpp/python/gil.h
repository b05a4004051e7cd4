// Gives up the GIL for a scope, and takes it back for parts of that scope.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace trtcompile {

/// No thread waits for a workspace's mutex while it holds the GIL, so the thread that has the
/// mutex can safely wait for the GIL.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { restore(); }

  template <class Function>
  auto with_gil(Function function) {
    struct Release {
      ~Release() { PyEval_SaveThread(); }
    };
    restore();
    Release release;
    return function();
  }

 private:
  void restore() noexcept {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // At exit, Python before 3.14 unwinds a daemon thread that asks for the GIL. Through C++
      // destructors that aborts the process, so park the thread as 3.14 does.
      for (;;) pause();
    }
  }

  PyThreadState* thread_;
};

}  // namespace trtcompile
