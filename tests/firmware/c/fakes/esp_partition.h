// The Arduino core's usual SPIFFS partition, as NOR flash in memory.
#pragma once
#include "WiFi.h"

enum esp_partition_type_t { ESP_PARTITION_TYPE_DATA };
enum esp_partition_subtype_t { ESP_PARTITION_SUBTYPE_DATA_SPIFFS };
enum esp_partition_mmap_memory_t { ESP_PARTITION_MMAP_DATA };
typedef uint32_t esp_partition_mmap_handle_t;
struct esp_partition_t {
  uint32_t size;
};
alignas(4096) inline uint8_t partition_bytes[0x160000];

inline const esp_partition_t *esp_partition_find_first(esp_partition_type_t, esp_partition_subtype_t, const char *) {
  static const esp_partition_t partition = {sizeof partition_bytes};
  return &partition;
}

inline esp_err_t esp_partition_mmap(const esp_partition_t *, size_t offset, size_t, esp_partition_mmap_memory_t,
                                    const void **mapped, esp_partition_mmap_handle_t *) {
  *mapped = partition_bytes + offset;
  return ESP_OK;
}

inline esp_err_t esp_partition_erase_range(const esp_partition_t *partition, size_t offset, size_t size) {
  if (offset % 4096 || size % 4096 || offset + size > partition->size) return -1;
  memset(partition_bytes + offset, 0xff, size);
  return ESP_OK;
}

inline esp_err_t esp_partition_write(const esp_partition_t *partition, size_t offset, const void *bytes, size_t size) {
  if (offset + size > partition->size) return -1;
  for (size_t n = 0; n < size; n++) partition_bytes[offset + n] &= static_cast<const uint8_t *>(bytes)[n];
  return ESP_OK;
}
