// What the sketch uses of the Arduino core and FreeRTOS. sketch_host.cpp gives it behaviour.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <deque>
#include <string>

#define SET_LOOP_TASK_STACK_SIZE(bytes) size_t getArduinoLoopTaskStackSize() { return bytes; }
#define pdMS_TO_TICKS(ms) (ms)
typedef int esp_err_t;
enum { ESP_OK, WIFI_STA };
unsigned long millis();
void delay(uint32_t ms);

struct String {
  std::string text;
  bool endsWith(const char *end) const { return text.size() >= strlen(end) && text.substr(text.size() - strlen(end)) == end; }
  bool operator==(const char *other) const { return text == other; }
  int indexOf(const char *part) const { return static_cast<int>(text.find(part)); }
};

inline struct {
  void begin(unsigned long) {}
  void println(const char *line) { printf("serial %s\n", line); }
} Serial;

enum wl_status_t { WL_CONNECTED, WL_DISCONNECTED };
enum wifi_scan_method_t { WIFI_FAST_SCAN, WIFI_ALL_CHANNEL_SCAN };
enum DisconnectReason { NO_AP_FOUND, BEACON_TIMEOUT, AUTH_FAIL, ASSOC_LEAVE };
enum { WIFI_SCAN_FAILED = -2, NETWORK_AP_COUNT = 2, OUT_OF_REACH_DBM = -127 };

// sketch_host.cpp defines the surroundings: the APs of the tag's own network, in channel order.
int get_network_rssi_dbm(int ap);
bool is_login_accepted();
unsigned long get_connect_duration_ms();

// Connects and reconnects by the rules of the ESP32 Arduino core 3. A scan fails while it connects.
inline struct WiFiClass {
  void mode(int) {}
  void setAutoReconnect(bool is_enabled) { is_auto_reconnect_enabled = is_enabled; }
  void setScanMethod(wifi_scan_method_t method) { scan_method = method; }
  void begin(const char *, const char *) { start_attempt(); }
  wl_status_t status() { return connected_ap < 0 ? WL_DISCONNECTED : WL_CONNECTED; }
  int16_t scanNetworks(bool async, bool show_hidden);
  String SSID(uint8_t item);
  uint8_t *BSSID(uint8_t item);
  int32_t RSSI(uint8_t item);
  int8_t RSSI() { return connected_ap < 0 ? 0 : get_network_rssi_dbm(connected_ap); }
  void scanDelete() {}

  bool is_auto_reconnect_enabled = true, is_connecting = false, has_retried = false;
  wifi_scan_method_t scan_method = WIFI_FAST_SCAN;
  int connected_ap = -1;
  unsigned long attempt_end_ms = 0;

  void start_attempt() {
    connected_ap = -1;
    is_connecting = true;
    attempt_end_ms = millis() + get_connect_duration_ms();
  }

  // The first failure is always retried. AUTH_FAIL is not after that, and ASSOC_LEAVE never is.
  void handle_disconnect(DisconnectReason reason) {
    connected_ap = -1;
    if (reason == ASSOC_LEAVE) return;
    if (!has_retried || (is_auto_reconnect_enabled && reason != AUTH_FAIL)) start_attempt();
    has_retried = true;
  }

  // A fast scan takes the first AP in reach. Once connected, the core never looks for a better one.
  void advance() {
    if (connected_ap >= 0 && get_network_rssi_dbm(connected_ap) == OUT_OF_REACH_DBM) handle_disconnect(BEACON_TIMEOUT);
    if (!is_connecting || millis() < attempt_end_ms) return;
    is_connecting = false;
    int chosen_ap = 0;
    for (int ap = 1; ap < NETWORK_AP_COUNT; ap++) {
      const bool may_replace = scan_method == WIFI_ALL_CHANNEL_SCAN || get_network_rssi_dbm(chosen_ap) == OUT_OF_REACH_DBM;
      if (may_replace && get_network_rssi_dbm(ap) > get_network_rssi_dbm(chosen_ap)) chosen_ap = ap;
    }
    if (get_network_rssi_dbm(chosen_ap) == OUT_OF_REACH_DBM) return handle_disconnect(NO_AP_FOUND);
    if (!is_login_accepted()) return handle_disconnect(AUTH_FAIL);
    connected_ap = chosen_ap;
    printf("associated %d\n", connected_ap);
  }
} WiFi;

typedef struct Queue {
  size_t length, item_bytes;
  std::deque<std::string> items;
} *QueueHandle_t;

inline QueueHandle_t xQueueCreate(size_t length, size_t item_bytes) { return new Queue{length, item_bytes, {}}; }

inline bool xQueueSend(QueueHandle_t queue, const void *item, uint32_t) {
  if (queue->items.size() == queue->length) return false;
  queue->items.emplace_back(static_cast<const char *>(item), queue->item_bytes);
  return true;
}

inline bool xQueueReceive(QueueHandle_t queue, void *item, uint32_t wait_ms) {
  if (queue->items.empty()) return delay(wait_ms), false;
  memcpy(item, queue->items.front().data(), queue->item_bytes);
  queue->items.pop_front();
  return true;
}
