// A saved model's one or two files: JSON, then checksummed parts. See docs/file-format.md.
#pragma once

#include "json.h"
#include "trtcompile/errors.h"

namespace trtcompile::model {

/// A file in which every length and checksum has been checked, but nothing interpreted.
struct File {
  std::string name;
  Json document;
  std::vector<std::string_view> parts;
  /// What `parts` point into, unless the caller keeps that.
  std::shared_ptr<const char[]> bytes;
};

File read_file(const std::string& path);
File read_bytes(std::string_view bytes);

FileError malformed_file(const std::string& name, const Malformed& problem);

}  // namespace trtcompile::model
