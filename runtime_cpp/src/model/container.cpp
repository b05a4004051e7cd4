// Reads the container, and finds the data file.
#include "container.h"

#include <sys/stat.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace trtcompile::model {
namespace {

constexpr std::string_view kMagic = "\x89TRTC\r\n\x1a";
constexpr size_t kFormatAt = 8, kLengthAt = 12, kChecksumAt = 20, kManifestAt = 36;
constexpr uint64_t kNewestFormat = 2, kMaxManifestBytes = 1 << 28;

struct Container {
  File file;
  std::string kind, checksum;
};

std::string hex(std::string_view bytes) {
  std::string text;
  for (unsigned char byte : bytes) {
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text;
}

std::string checksum(std::string_view bytes) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data(), bytes.size()));
  return hex({reinterpret_cast<const char*>(canonical.digest), sizeof canonical.digest});
}

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i--;) value = value << 8 | static_cast<unsigned char>(bytes[i]);
  return value;
}

void check_magic(const std::string& name, std::string_view start) {
  if (kMagic.substr(0, start.size()) != start.substr(0, kMagic.size())) {
    throw FileError(name + " was not saved by trtcompile, or its start is damaged.");
  }
}

Container unpack(const std::string& name, std::string_view bytes) try {
  const auto damaged = [&](const std::string& problem) {
    return FileError(name + " is " + problem + ". Copy it again, or save the model again.");
  };
  const std::string size = "it has " + std::to_string(bytes.size()) + " bytes";
  check_magic(name, bytes);
  if (bytes.size() < kManifestAt) throw damaged("truncated: " + size);
  const uint64_t format = little_endian(bytes.substr(kFormatAt, kLengthAt - kFormatAt));
  const uint64_t length = little_endian(bytes.substr(kLengthAt, kChecksumAt - kLengthAt));
  if (length > bytes.size() - kManifestAt || length > kMaxManifestBytes) {
    throw damaged("truncated or damaged: " + size + ", and a manifest of " +
                  std::to_string(length));
  }
  const std::string_view text = bytes.substr(kManifestAt, length);
  const std::string digest = hex(bytes.substr(kChecksumAt, kManifestAt - kChecksumAt));
  if (checksum(std::string(bytes.substr(0, kChecksumAt)).append(text)) != digest) {
    throw damaged("damaged: its manifest fails its checksum");
  }
  if (format < 1 || format > kNewestFormat) {
    throw VersionError(name + " has format " + std::to_string(format) +
                       ", but this trtcompile reads 1 to " + std::to_string(kNewestFormat) +
                       ". Upgrade trtcompile.");
  }
  const Json manifest = Json::parse(text);
  std::vector<std::string_view> parts;
  bytes.remove_prefix(kManifestAt + length);
  for (const Json& entry : manifest["parts"].items()) {
    const size_t count = entry["bytes"].index(INT64_MAX);
    if (count > bytes.size()) throw damaged("truncated: " + size);
    if (checksum(bytes.substr(0, count)) != entry["xxh128"].text()) {
      throw damaged("damaged: part " + std::to_string(parts.size()) + " fails its checksum");
    }
    parts.push_back(bytes.substr(0, count));
    bytes.remove_prefix(count);
  }
  if (!bytes.empty()) throw damaged("damaged: " + size + ", which is too many");
  return {{name, manifest["document"], parts, nullptr}, manifest["kind"].text(), digest};
} catch (const Malformed& problem) {
  throw malformed_file(name, problem);
}

Container unpack_file(const std::string& path) {
  const auto unreadable = [&] {
    return FileError("Cannot read " + path + ": " + (errno ? std::strerror(errno) : "it shrank") +
                     ".");
  };
  struct stat status;
  if (stat(path.c_str(), &status)) throw unreadable();
  // Opening a pipe would block.
  if (!S_ISREG(status.st_mode)) throw FileError(path + " is not a regular file.");
  const auto close = [](FILE* opened) { std::fclose(opened); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  if (!file || fstat(fileno(file.get()), &status)) throw unreadable();
  char start[kMagic.size()];
  check_magic(path, {start, std::fread(start, 1, sizeof start, file.get())});
  std::rewind(file.get());

  const size_t size = status.st_size;
  const std::shared_ptr<char[]> bytes(new char[size]);
  errno = 0;
  if (std::fread(bytes.get(), 1, size, file.get()) != size) throw unreadable();
  Container container = unpack(path, {bytes.get(), size});
  container.file.bytes = bytes;
  return container;
}

File model_in(const Container& container) {
  if (container.kind != "model") {
    throw FileError(container.file.name + " is a " + container.kind +
                    " file. Load the model's own file.");
  }
  return container.file;
}

bool is_data_name(std::string_view name) {
  constexpr std::string_view kSuffix = ".data", kSeparators("/\\\0", 3);
  return name.size() > kSuffix.size() && name.substr(name.size() - kSuffix.size()) == kSuffix &&
         name.find_first_of(kSeparators) == name.npos;
}

}  // namespace

File read_file(const std::string& path) try {
  File file = model_in(unpack_file(path));
  const std::optional<Json> pointer = file.document.find("data");
  if (!pointer) return file;
  const std::string name = (*pointer)["name"].text();
  require(is_data_name(name), "its data file is not a .data file in the same folder");
  const std::string data_path = path.substr(0, path.rfind('/') + 1) + name;
  if (struct stat status; stat(data_path.c_str(), &status) && errno == ENOENT) {
    throw FileError(path + " keeps its engines in " + name +
                    ", which is missing. Put that file in the same folder.");
  }
  const Container data = unpack_file(data_path);
  if (data.checksum != (*pointer)["checksum"].text()) {
    throw FileError(data_path + " is not the data file that " + path +
                    " was saved with. Copy the two together.");
  }
  return {path, file.document, data.file.parts, data.file.bytes};
} catch (const Malformed& problem) {
  throw malformed_file(path, problem);
}

File read_bytes(std::string_view bytes) {
  File file = model_in(unpack("The model in memory", bytes));
  if (file.document.is_object() && file.document.find("data")) {
    throw FileError(file.name + " keeps its engines in a second file. Load it by its path.");
  }
  return file;
}

FileError malformed_file(const std::string& name, const Malformed& problem) {
  return FileError(name + " does not follow the format: " + problem.what() +
                   ". Save the model again.");
}

}  // namespace trtcompile::model
