// How test programs and tests/native.py exchange numbers, texts and tensors.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "trtcompile/tensor.h"

struct HostTensor {
  trtcompile::DType dtype;
  trtcompile::Shape shape;
  std::string bytes;
};

/// A number is 8 bytes, and all else is made of numbers and bytes.
struct Wire {
  FILE *in, *out;

  bool has_more() const {
    std::fflush(out);
    return std::ungetc(std::fgetc(in), in) != EOF;
  }
  int64_t number() const {
    int64_t value;
    read(&value, sizeof value);
    return value;
  }
  std::string text() const {
    std::string bytes(number(), '\0');
    read(bytes.data(), bytes.size());
    return bytes;
  }
  trtcompile::Shape shape() const {
    std::vector<int64_t> sizes(number());
    for (int64_t& size : sizes) size = number();
    return {sizes.data(), sizes.size()};
  }
  HostTensor tensor() const { return {static_cast<trtcompile::DType>(number()), shape(), text()}; }

  const Wire& operator<<(int64_t value) const {
    std::fwrite(&value, sizeof value, 1, out);
    return *this;
  }
  const Wire& operator<<(const std::string& bytes) const {
    *this << bytes.size();
    std::fwrite(bytes.data(), 1, bytes.size(), out);
    return *this;
  }
  const Wire& operator<<(const HostTensor& x) const {
    *this << static_cast<int64_t>(x.dtype) << x.shape.rank();
    for (int64_t size : x.shape) *this << size;
    return *this << x.bytes;
  }

 private:
  void read(void* target, size_t count) const {
    std::fflush(out);
    if (std::fread(target, 1, count, in) != count) std::abort();
  }
};

using Named = std::vector<std::pair<std::string, HostTensor>>;

/// Reads one request from the Python test, and sends what `session.answer` returns for it.
/// If that throws, nothing has been sent, and the caller sends the error's text.
template <typename Session>
void answer_next(const Wire& wire, Session& session) {
  const std::string command = wire.text(), word = wire.text();
  Named given(wire.number());
  for (auto& [name, x] : given) name = wire.text(), x = wire.tensor();
  const Named reply = session.answer(command, word, given);
  wire << std::string() << reply.size();
  for (const auto& [name, x] : reply) wire << name << x;
}
