// What the sketch uses of ESP-MQTT. sketch_host.cpp gives it behaviour.
#pragma once
#include "WiFi.h"

typedef const char *esp_event_base_t;
typedef void (*esp_event_handler_t)(void *, esp_event_base_t, int32_t, void *);
typedef struct esp_mqtt_client *esp_mqtt_client_handle_t;
enum esp_mqtt_event_id_t { MQTT_EVENT_ANY = -1, MQTT_EVENT_CONNECTED = 1, MQTT_EVENT_SUBSCRIBED = 3, MQTT_EVENT_DATA = 6 };

typedef struct esp_mqtt_event_t {
  char *data;
  int data_len, total_data_len;
  char *topic;
  int topic_len;
} *esp_mqtt_event_handle_t;

struct esp_mqtt_client_config_t {
  struct {
    struct { const char *uri; } address;
    struct { const char *certificate; } verification;
  } broker;
  struct {
    struct { const char *certificate, *key; } authentication;
  } credentials;
  struct { int size; } buffer;
};

esp_mqtt_client_handle_t esp_mqtt_client_init(const esp_mqtt_client_config_t *config);
esp_err_t esp_mqtt_client_register_event(esp_mqtt_client_handle_t, esp_mqtt_event_id_t, esp_event_handler_t, void *);
esp_err_t esp_mqtt_client_start(esp_mqtt_client_handle_t);
int esp_mqtt_client_publish(esp_mqtt_client_handle_t, const char *topic, const char *data, int len, int qos, int retain);
int esp_mqtt_client_subscribe_single(esp_mqtt_client_handle_t, const char *topic, int qos);
int esp_mqtt_client_unsubscribe(esp_mqtt_client_handle_t, const char *topic);
