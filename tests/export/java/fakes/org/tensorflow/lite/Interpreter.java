package org.tensorflow.lite;

import java.io.IOException;
import java.lang.reflect.Array;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.Map;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** Answers with what the real interpreter gave for exactly these inputs, from recording.json. */
public final class Interpreter {
  public static int open;
  private final JSONObject recording;

  public Interpreter(ByteBuffer model) {
    if (!model.isDirect() || model.order() != ByteOrder.nativeOrder()) throw new IllegalArgumentException("bad buffer");
    if (model.capacity() < 8 || model.get(4) != 'T' || model.get(7) != '3') throw new IllegalArgumentException("no model");
    try {
      recording = new JSONObject(new String(Files.readAllBytes(Paths.get("recording.json")), "UTF-8"));
    } catch (IOException | JSONException error) {
      throw new AssertionError(error);
    }
    open++;
  }

  public void runSignature(Map<String, Object> inputs, Map<String, Object> outputs, String signature) {
    try {
      String key = Arrays.deepToString(new Object[] {inputs.get("dbm"), inputs.get("other_dbm")});
      JSONObject recorded = recording.getJSONObject(signature + key);
      for (Map.Entry<String, Object> output : outputs.entrySet()) {
        JSONArray values = recorded.getJSONArray(output.getKey());
        Object row = Array.get(output.getValue(), 0);
        if (Array.getLength(row) != values.length()) throw new IllegalArgumentException("bad shape");
        for (int n = 0; n < values.length(); n++) {
          if (values.get(n) instanceof Integer) ((int[]) row)[n] = values.getInt(n);
          else ((float[]) row)[n] = (float) values.getDouble(n);
        }
      }
    } catch (JSONException error) {
      throw new AssertionError(error);
    }
  }

  public void close() { open--; }
}
