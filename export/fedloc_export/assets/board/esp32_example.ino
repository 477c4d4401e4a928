// A tag on an ESP32, with the Arduino core 3, which includes TensorFlow Lite Micro and Mbed TLS.
// Put this sketch in a folder of its own name, with the .c and .h files beside it.
//
// With fedloc_secrets.h ('coordinator export --enrolment'), it joins that fleet, fetches its model
// from there, and keeps two in the "spiffs" partition, which it overwrites. Without, it prints the
// fixes of the built-in model. If that makes the sketch too large, choose the "Huge APP" partitions.
#include <WiFi.h>

#include <new>

#include "fedloc_model.h"
#include "fedloc_tag.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/schema/schema_generated.h"

#if __has_include("fedloc_secrets.h")
#include <esp_partition.h>
#include <mqtt_client.h>

#include "fedloc_mbedtls.h"
#include "fedloc_secrets.h"
#endif

#define WIFI_NAME "your network"
#define WIFI_PASSWORD "its password"

SET_LOOP_TASK_STACK_SIZE(16 * 1024);  // signatures are checked on it

static fedloc_platform platform;
static fedloc_tag tag;
alignas(16) static uint8_t arena[FEDLOC_ARENA_BYTES + 16 * 1024];  // later models may be larger
static tflite::MicroMutableOpResolver<3> operators;
static tflite::MicroInterpreter *interpreter;

// The strongest AP of WIFI_NAME in the latest scan. Until there is a scan, the network counts as in reach.
constexpr int UNDETECTED_DBM = -127;
static int strongestNetworkDbm = UNDETECTED_DBM + 1;
static uint32_t scanCount;

static int scan(fedloc_reading *readings, int most) {
  const int found = WiFi.scanNetworks(/*async=*/false, /*show_hidden=*/true);
  int count = 0;
  if (found >= 0) strongestNetworkDbm = UNDETECTED_DBM, scanCount++;
  for (int n = 0; n < found; n++) {
    if (WiFi.SSID(n) == WIFI_NAME && WiFi.RSSI(n) > strongestNetworkDbm) strongestNetworkDbm = WiFi.RSSI(n);
    if (count == most || WiFi.SSID(n).endsWith("_nomap") || WiFi.SSID(n).indexOf("_optout") >= 0) continue;
    memcpy(readings[count].bssid, WiFi.BSSID(n), 6);
    readings[count++].dbm = WiFi.RSSI(n);
  }
  WiFi.scanDelete();
  return found < 0 ? -1 : count;
}

static int8_t *load(const fedloc_model *model) {
  alignas(tflite::MicroInterpreter) static uint8_t place[sizeof(tflite::MicroInterpreter)];
  if (model->header.arena_bytes > sizeof arena) return nullptr;
  // The old one holds nothing outside the arena. Its destructor would read a model that may be erased.
  interpreter = new (place) tflite::MicroInterpreter(tflite::GetModel(model->tflite), operators, arena, sizeof arena);
  if (interpreter->AllocateTensors() != kTfLiteOk || interpreter->outputs_size() != model->outputs) return nullptr;
  for (size_t n = 0; n < model->outputs; n++) {
    if (interpreter->output(n)->bytes != model->output_sizes[n]) return nullptr;
  }
  return interpreter->input(0)->bytes == model->header.aps ? interpreter->input(0)->data.int8 : nullptr;
}

static int invoke(const int8_t **outputs) {
  if (interpreter->Invoke() != kTfLiteOk) return 0;
  for (size_t n = 0; n < interpreter->outputs_size(); n++) outputs[n] = interpreter->output(n)->data.int8;
  return 1;
}

#ifdef FEDLOC_BROKER
// MQTT has a task of its own, so its events reach the tag through a queue. No topic means "connected".
struct Message {
  char topic[FEDLOC_TOPIC_BYTES];
  uint8_t payload[FEDLOC_MESSAGE_BYTES];
  int size;
};
static QueueHandle_t inbox;
static esp_mqtt_client_handle_t mqtt;
static const esp_partition_t *flash;

static void onMqtt(void *, esp_event_base_t, int32_t id, void *data) {
  static Message message;
  const auto *event = static_cast<esp_mqtt_event_handle_t>(data);
  memset(&message, 0, sizeof message);
  if (id == MQTT_EVENT_DATA && event->data_len == event->total_data_len && event->topic_len > 0 &&
      event->topic_len < FEDLOC_TOPIC_BYTES && event->data_len <= FEDLOC_MESSAGE_BYTES) {
    memcpy(message.topic, event->topic, event->topic_len);
    memcpy(message.payload, event->data, message.size = event->data_len);
  } else if (id != MQTT_EVENT_CONNECTED) {
    return;
  }
  xQueueSend(inbox, &message, 0);
}

// The core's own reconnection never pauses, and scans fail while it connects. It also never roams, and
// gives up after a failed login. So the sketch starts each attempt itself, just after a scan.
constexpr uint32_t RETRY_MS = 15000, HIDDEN_RETRY_MS = 60000;
constexpr int ROAM_BELOW_DBM = -67, ROAM_MARGIN_DB = 10;
static uint32_t lastAttemptMs;

static void connectWifi() {
  lastAttemptMs = millis();
  WiFi.begin(WIFI_NAME, WIFI_PASSWORD);
}

static void maintainWifi(bool hasJustScanned) {
  const uint32_t elapsedMs = millis() - lastAttemptMs;
  if (WiFi.status() == WL_CONNECTED) {
    const bool hasBetterAp = WiFi.RSSI() < ROAM_BELOW_DBM && strongestNetworkDbm >= WiFi.RSSI() + ROAM_MARGIN_DB;
    if (hasJustScanned && hasBetterAp && elapsedMs >= RETRY_MS) connectWifi();
    return;
  }
  // A hidden network shows in no scan, and a tag without a model does not scan.
  const uint32_t retryMs = strongestNetworkDbm > UNDETECTED_DBM ? RETRY_MS : HIDDEN_RETRY_MS;
  if (elapsedMs >= (hasJustScanned ? retryMs : retryMs + platform.interval_ms)) connectWifi();
}

static void startTag() {
  const void *mapped;
  esp_partition_mmap_handle_t handle;
  flash = esp_partition_find_first(ESP_PARTITION_TYPE_DATA, ESP_PARTITION_SUBTYPE_DATA_SPIFFS, nullptr);
  if (flash && esp_partition_mmap(flash, 0, flash->size, ESP_PARTITION_MMAP_DATA, &mapped, &handle) == ESP_OK) {
    platform.slot_bytes = flash->size / 2 / FEDLOC_SECTOR_BYTES * FEDLOC_SECTOR_BYTES;
    for (int slot = 0; slot < 2; slot++) platform.slots[slot] = static_cast<const uint8_t *>(mapped) + slot * platform.slot_bytes;
  } else {
    Serial.println("There is nowhere to keep a model. Choose a partition scheme with SPIFFS.");
  }
  platform.site = FEDLOC_SITE;
  platform.device = FEDLOC_DEVICE;
  platform.erase = [](int slot, uint32_t offset) -> int {
    return esp_partition_erase_range(flash, slot * platform.slot_bytes + offset, FEDLOC_SECTOR_BYTES) == ESP_OK;
  };
  platform.write = [](int slot, uint32_t offset, const uint8_t *bytes, uint32_t size) -> int {
    return esp_partition_write(flash, slot * platform.slot_bytes + offset, bytes, size) == ESP_OK;
  };
  if (FEDLOC_PUBLISH_FIXES) {
    platform.publish = [](const char *topic, const char *json) -> int { return esp_mqtt_client_publish(mqtt, topic, json, 0, 0, 0) >= 0; };
  }
  platform.subscribe = [](const char *topic, int on) -> int {
    return (on ? esp_mqtt_client_subscribe_single(mqtt, topic, 0) : esp_mqtt_client_unsubscribe(mqtt, topic)) >= 0;
  };
  platform.sha256 = fedloc_mbedtls_sha256;
  platform.verify = [](const uint8_t *digest, const uint8_t *signature, uint32_t size) {
    return fedloc_mbedtls_verify(FEDLOC_AUTHORITY, digest, signature, size);
  };
  fedloc_tag_start(&tag, &platform, nullptr, 0);

  WiFi.setAutoReconnect(false);
  WiFi.setScanMethod(WIFI_ALL_CHANNEL_SCAN);  // to join the strongest AP, not the first
  connectWifi();
  esp_mqtt_client_config_t config = {};
  config.broker.address.uri = FEDLOC_BROKER;
  config.broker.verification.certificate = FEDLOC_AUTHORITY;
  config.credentials.authentication.certificate = FEDLOC_CERTIFICATE;
  config.credentials.authentication.key = FEDLOC_KEY;
  config.buffer.size = FEDLOC_MESSAGE_BYTES + FEDLOC_TOPIC_BYTES + 16;
  inbox = xQueueCreate(3, sizeof(Message));
  mqtt = esp_mqtt_client_init(&config);
  esp_mqtt_client_register_event(mqtt, MQTT_EVENT_ANY, onMqtt, nullptr);
  esp_mqtt_client_start(mqtt);
}

static void receiveMessages() {
  static Message message;
  while (xQueueReceive(inbox, &message, pdMS_TO_TICKS(200))) {
    if (message.topic[0]) fedloc_tag_receive(&tag, message.topic, message.payload, message.size);
    else fedloc_tag_connected(&tag);
  }
}
#else
static void startTag() {
  platform.site = platform.device = "";
  fedloc_tag_start(&tag, &platform, fedloc_built_in, sizeof fedloc_built_in);
}

static void receiveMessages() { delay(200); }
static void maintainWifi(bool) {}
#endif

void setup() {
  Serial.begin(115200);
  WiFi.mode(WIFI_STA);
  operators.AddFullyConnected();
  operators.AddSoftmax();
  operators.AddConcatenation();
  platform.interval_ms = 5000;
  platform.now_ms = []() -> uint32_t { return millis(); };
  platform.scan = scan;
  platform.located = [](const char *json) { Serial.println(json); };
  platform.load = load;
  platform.invoke = invoke;
  startTag();
}

void loop() {
  receiveMessages();
  const uint32_t previousScanCount = scanCount;
  fedloc_tag_poll(&tag);
  maintainWifi(scanCount != previousScanCount);
  static uint32_t refused;
  if (refused != tag.refused_serial) Serial.println("The fleet's new model does not fit this board.");
  refused = tag.refused_serial;
}
