// Runs the sketch for 20 simulated seconds, with the real Mbed TLS. The broker's retained messages are
// files under the working directory, and each scan hears the model's first APs, named as the argument.
// A second argument names a scenario for the tag's own network, which changes at 60 s and runs for 120 s.
#include <fstream>
#include <iterator>

#include "esp32_example.ino"
#include "mqtt_client.h"

static unsigned long clock_ms;
static const char *ssid;
static std::string scenario;
enum { SITE_AP_COUNT = 10, CHANGE_MS = 60000 };

unsigned long millis() { return clock_ms; }
void delay(uint32_t ms) {
  if (scenario == "assoc_leave" && clock_ms < CHANGE_MS && clock_ms + ms >= CHANGE_MS) WiFi.handle_disconnect(ASSOC_LEAVE);
  clock_ms += ms;
  WiFi.advance();
}

int get_network_rssi_dbm(int ap) {
  if (scenario == "out_of_reach" || (scenario == "returns" && clock_ms < CHANGE_MS)) return OUT_OF_REACH_DBM;
  if (scenario == "second_is_stronger") return ap ? -60 : -80;
  if (scenario == "moves" && clock_ms >= CHANGE_MS) return ap ? -60 : -85;
  if (scenario == "fluctuates") return ap ? -73 + (clock_ms / 7000 % 2 ? 4 : -4) : -73;
  return ap ? -85 : -60;
}
bool is_login_accepted() { return scenario != "auth_fail" || clock_ms >= CHANGE_MS; }
unsigned long get_connect_duration_ms() { return scenario.empty() ? 0 : 2400; }

int16_t WiFiClass::scanNetworks(bool, bool) {
  advance();
  if (is_connecting) return WIFI_SCAN_FAILED;
  const bool is_network_listed = !scenario.empty() && get_network_rssi_dbm(0) != OUT_OF_REACH_DBM;
  return SITE_AP_COUNT + (is_network_listed ? NETWORK_AP_COUNT : 0);
}
String WiFiClass::SSID(uint8_t item) { return {item < SITE_AP_COUNT ? ssid : WIFI_NAME}; }
uint8_t *WiFiClass::BSSID(uint8_t item) { return const_cast<uint8_t *>(tag.model.bssids) + 6 * item; }
int32_t WiFiClass::RSSI(uint8_t item) { return item < SITE_AP_COUNT ? -75 : get_network_rssi_dbm(item - SITE_AP_COUNT); }

tflite::MicroInterpreter::MicroInterpreter(const Model *, const MicroOpResolver &, uint8_t *memory, size_t) {
  outputs_ = tag.model.outputs;
  for (size_t n = 0; n <= outputs_; memory += tensors_[n++].bytes) {
    tensors_[n] = {{reinterpret_cast<int8_t *>(memory)}, n ? tag.model.output_sizes[n - 1] : tag.model.header.aps};
  }
}

#ifdef FEDLOC_BROKER
static esp_event_handler_t handler;
static int buffer_bytes;

static const unsigned char *bytes_of(const char *text) { return reinterpret_cast<const unsigned char *>(text); }

// Says whether Mbed TLS takes the key, and finds the certificate to be the authority's.
esp_mqtt_client_handle_t esp_mqtt_client_init(const esp_mqtt_client_config_t *config) {
  static mbedtls_x509_crt authority, ours;
  static mbedtls_pk_context key;
  const char *pem[] = {config->broker.verification.certificate, config->credentials.authentication.certificate,
                       config->credentials.authentication.key};
  uint32_t flags;
  const bool bad = mbedtls_x509_crt_parse(&authority, bytes_of(pem[0]), strlen(pem[0]) + 1) ||
                   mbedtls_x509_crt_parse(&ours, bytes_of(pem[1]), strlen(pem[1]) + 1) ||
                   mbedtls_x509_crt_verify(&ours, &authority, nullptr, nullptr, &flags, nullptr, nullptr) ||
#if MBEDTLS_VERSION_MAJOR < 3
                   mbedtls_pk_parse_key(&key, bytes_of(pem[2]), strlen(pem[2]) + 1, nullptr, 0);
#else
                   mbedtls_pk_parse_key(&key, bytes_of(pem[2]), strlen(pem[2]) + 1, nullptr, 0, nullptr, nullptr);
#endif
  printf("%s %s\n", bad ? "refused" : "joined", config->broker.address.uri);
  buffer_bytes = config->buffer.size;
  return nullptr;
}

esp_err_t esp_mqtt_client_register_event(esp_mqtt_client_handle_t, esp_mqtt_event_id_t, esp_event_handler_t on, void *) {
  handler = on;
  return ESP_OK;
}

esp_err_t esp_mqtt_client_start(esp_mqtt_client_handle_t) {
  esp_mqtt_event_t event = {};
  handler(nullptr, "", MQTT_EVENT_CONNECTED, &event);
  return ESP_OK;
}

int esp_mqtt_client_publish(esp_mqtt_client_handle_t, const char *topic, const char *data, int, int, int) {
  return printf("%s %s\n", topic, data);
}

int esp_mqtt_client_subscribe_single(esp_mqtt_client_handle_t, const char *topic, int) {
  std::ifstream file(topic, std::ios::binary);
  std::string name = topic, payload(std::istreambuf_iterator<char>(file), {});
  const int size = payload.size(), topic_size = name.size();
  esp_mqtt_event_t none = {}, event = {payload.data(), std::min(size, buffer_bytes - topic_size - 5), size, name.data(), topic_size};
  handler(nullptr, "", MQTT_EVENT_SUBSCRIBED, &none);
  if (size) handler(nullptr, "", MQTT_EVENT_DATA, &event);
  return 1;
}

int esp_mqtt_client_unsubscribe(esp_mqtt_client_handle_t, const char *) { return 1; }
#endif

int main(int argument_count, char **arguments) {
  ssid = arguments[1];
  scenario = argument_count > 2 ? arguments[2] : "";
  for (setup(); clock_ms < (scenario.empty() ? 20000 : 2 * CHANGE_MS);) loop();
}
